#include <algorithm>
#include <bit>
#include <string>
#include <vector>

#include "backends/cuda/cache/append.cuh"
#include "backends/cuda/cache/gather.cuh"
#include "backends/cuda/cache/keep_accepted.cuh"
#include "backends/cuda/cache/locate.cuh"
#include "backends/cuda/decode_params.cuh"
#include "backends/cuda/merge/merge.cuh"
#include "backends/cuda/ops.hpp"
#include "backends/cuda/ptx/launch.cuh"

namespace latentia::detail {
namespace gpu {
namespace {

std::vector<DeviceInfo> describe_devices() {
  int driver_version = 0;
  require(cudaDriverGetVersion(&driver_version), "ask for its driver's version");
  if (driver_version == 0) throw Error("CUDA cannot be used: no NVIDIA driver is installed");
  int count = 0;
  require(cudaGetDeviceCount(&count), "find a GPU");
  std::vector<DeviceInfo> devices;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    require(cudaGetDeviceProperties(&properties, index), "describe a GPU");
    devices.push_back({.device = {DeviceType::cuda, index},
                       .name = properties.name,
                       .compute_capability = 10 * properties.major + properties.minor,
                       .multiprocessors = properties.multiProcessorCount,
                       .shared_bytes_per_block = properties.sharedMemPerBlockOptin});
  }
  return devices;
}

dim3 blocks_for(std::int64_t items, std::int64_t items_per_block) {
  return {static_cast<unsigned>(ceil_div(items, items_per_block))};
}

void finish_work() { require(cudaDeviceSynchronize(), "finish earlier work"); }

// The default stream alone would wait neither for other streams nor for the copy itself.
void copy(void* target, const void* source, std::size_t bytes, cudaMemcpyKind direction) {
  finish_work();
  require(cudaMemcpy(target, source, bytes, direction), "copy memory");
  finish_work();
}

class CudaOps final : public DeviceOps {
 public:
  [[nodiscard]] DeviceInfo info(int index) const override {
    // Asking is slow, and a process's GPUs never change.
    static const std::vector<DeviceInfo> devices = describe_devices();
    if (index < 0 || index >= std::ssize(devices)) {
      throw Error("device is cuda:" + std::to_string(index) + ", but its index must be from 0 to " +
                  std::to_string(std::ssize(devices) - 1));
    }
    return devices[index];
  }

  [[nodiscard]] int select(int index) const override {
    int previous = 0;
    require(cudaGetDevice(&previous), "find the current GPU");
    if (index != previous) require(cudaSetDevice(index), "select a GPU");
    return previous;
  }

  void load() const override {
    constexpr std::size_t kDefaultSharedBytes = 48 * 1024;
    load_kernel(append_kernel<__nv_bfloat16>);
    load_kernel(append_kernel<__half>);
    load_kernel(fused_append_kernel<__nv_bfloat16>, kDefaultSharedBytes);
    load_kernel(fused_append_kernel<__half>, kDefaultSharedBytes);
    load_kernel(gather_kernel<__nv_bfloat16>);
    load_kernel(gather_kernel<__half>);
    load_kernel(keep_accepted_kernel);
    load_kernel(locate_kernel);
    load_kernel(merge_kernel<__nv_bfloat16>);
    load_kernel(merge_kernel<__half>);
    load_kernel(merge_kernel<float>);
  }

  [[nodiscard]] std::uint64_t capture_id(Stream stream) const override {
    cudaStreamCaptureStatus status{};
    unsigned long long id = 0;
    require(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, &id),
            "describe a capture");
    return id;
  }

  [[nodiscard]] std::byte* allocate(std::size_t bytes) const override {
    std::byte* memory = nullptr;
    require(cudaMalloc(&memory, bytes), ("allocate " + std::to_string(bytes) + " bytes").c_str());
    return memory;
  }

  void release(std::byte* memory) const noexcept override {
    // It fails when the process is exiting, and then nothing is left to free.
    if (cudaFree(memory) != cudaSuccess) cudaGetLastError();
  }

  void zero(void* memory, std::size_t bytes) const override {
    finish_work();
    require(cudaMemset(memory, 0, bytes), "clear memory");
    finish_work();
  }

  void upload(void* memory, const void* host, std::size_t bytes) const override {
    copy(memory, host, bytes, cudaMemcpyHostToDevice);
  }

  void download(void* host, const void* memory, std::size_t bytes) const override {
    copy(host, memory, bytes, cudaMemcpyDeviceToHost);
  }

  void locate(const LocateArgs& args, FaultWord* fault, Stream stream) const override {
    // Even with no tokens, one block checks the ranges.
    const dim3 blocks = blocks_for(std::max(args.step.tokens, 1), kLocateThreads);
    launch(locate_kernel, {blocks, kLocateThreads}, LocateParams{args, fault}, stream);
  }

  void append(const AppendArgs& args, FaultWord* fault, Stream stream) const override {
    const AppendParams params(args, fault);
    if (params.tokens == 0) return;
    const auto kernel =
        args.latent.dtype == DType::bfloat16 ? append_kernel<__nv_bfloat16> : append_kernel<__half>;
    launch(kernel, {blocks_for(params.tokens, kAppendWarps), kAppendWarps * kWarpThreads}, params,
           stream);
  }

  void fused_append(const FusedAppendArgs& args, FaultWord* fault, Stream stream) const override {
    const FusedAppendParams params{
        .append = AppendParams(args.append, fault),
        .q_rope = Strided<Chunk>(args.q_rope),
        .positions = Indices(args.positions),
        .norm_weight = static_cast<const Chunk*>(args.norm_weight.data),
        .inverse_frequencies = Strided<const float>(args.inverse_frequencies),
        .heads = static_cast<int>(args.q_rope.shape[1]),
        .norm_epsilon = args.norm_epsilon,
        .rotary_scale = args.rotary_scale,
        .rotary_style = args.rotary_style};
    if (params.append.tokens == 0) return;
    const auto kernel = args.append.latent.dtype == DType::bfloat16
                            ? fused_append_kernel<__nv_bfloat16>
                            : fused_append_kernel<__half>;
    const std::size_t table_bytes = args.append.rope.shape[1] / 2 * sizeof(float2);
    // Starting early pays only among the short kernels of a layer's small step.
    constexpr std::int64_t kFewTokens = 16;
    launch(kernel,
           {.blocks = blocks_for(params.append.tokens, 1),
            .threads = kWarpThreads + kRotatingThreads,
            .shared_bytes = table_bytes,
            .start_early = params.append.tokens <= kFewTokens &&
                           can_start_early(info(args.append.latent.device.index))},
           params, stream);
  }

  void gather(const GatherArgs& args, FaultWord* fault, Stream stream) const override {
    const GatherParams params{.cache = args.cache,
                              .block_table = Strided<const int>(args.block_table),
                              .starts = Strided<const int>(args.starts),
                              .kv_indptr = static_cast<const int*>(args.kv_indptr.data),
                              .latent = Strided<Chunk>(args.latent),
                              .rope = Strided<Chunk>(args.rope),
                              .rows = args.latent.shape[0],
                              .table_width = args.block_table.shape[1],
                              .requests = static_cast<int>(args.starts.shape[0]),
                              .fault = fault};
    // Even with no rows, one block checks the ranges.
    const dim3 blocks = blocks_for(std::max<std::int64_t>(params.rows, 1), kGatherRows);
    const auto kernel =
        args.latent.dtype == DType::bfloat16 ? gather_kernel<__nv_bfloat16> : gather_kernel<__half>;
    launch(kernel, {blocks, kGatherThreads}, params, stream);
  }

  void keep_accepted(const KeepAcceptedArgs& args, FaultWord* fault, Stream stream) const override {
    const std::int64_t requests = args.starts.shape[0];
    if (requests == 0) return;
    const KeepAcceptedParams params{.cache = args.cache,
                                    .block_table = Strided<const int>(args.block_table),
                                    .starts = Strided<const int>(args.starts),
                                    .accepted = Strided<const std::uint64_t>(args.accepted),
                                    .table_width = args.block_table.shape[1],
                                    .fault = fault};
    launch(keep_accepted_kernel, {blocks_for(requests, 1), kKeepThreads}, params, stream);
  }

  void merge(const MergeArgs& args, Stream stream) const override {
    const int chunks = row_chunks(args.out);
    const MergeParams params{
        .out_a = Strided<const Chunk>(args.out_a),
        .out_b = Strided<const Chunk>(args.out_b),
        .lse_a = Strided<const float>(args.lse_a),
        .lse_b = Strided<const float>(args.lse_b),
        .out = Strided<Chunk>(args.out),
        .lse = Strided<float>(args.lse),
        .tokens = args.out.shape[0],
        .heads = args.out.shape[1],
        .chunks = chunks,
        .row_lanes = static_cast<int>(std::bit_ceil<unsigned>(std::min(chunks, kWarpThreads)))};
    const std::int64_t rows = params.tokens * params.heads;
    if (rows == 0) return;
    auto kernel = merge_kernel<float>;
    if (args.out.dtype == DType::bfloat16) kernel = merge_kernel<__nv_bfloat16>;
    if (args.out.dtype == DType::float16) kernel = merge_kernel<__half>;
    launch(kernel, {blocks_for(rows, kMergeThreads / params.row_lanes), kMergeThreads}, params,
           stream);
  }
};

}  // namespace
}  // namespace gpu

const DeviceOps& cuda_ops() {
  static const gpu::CudaOps ops;
  return ops;
}

}  // namespace latentia::detail
