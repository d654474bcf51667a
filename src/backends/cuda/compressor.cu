// Rotation, slot lists and compression. In each kernel a block takes one token.
//
// rotate:       the block fills a shared table with the token's sines and cosines, and then each
//               warp transforms a row at a time. A token with many heads has several blocks.
// store_state:  copies the token's values and gates to its slot in the window.
// write_row:    ends at once unless the token completes a group. Each thread pools a pair of
//               channels into shared memory, and then warp 0 transforms the row and stores it.
#include "backends/cuda/cache/append.cuh"
#include "backends/cuda/ptx/launch.cuh"
#include "backends/interface/compressor_ops.hpp"

namespace latentia::detail {
namespace gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpThreads;
constexpr int kHeadsPerBlock = 2 * kWarps;

// The whole block calls this.
__device__ void fill_rotations(const Transform& transform, std::int64_t position, float2* table) {
  for (int pair = threadIdx.x; pair < transform.pairs; pair += kThreads) {
    const float2 unit = rotation(position, transform.inverse_frequencies[pair], 1);
    table[pair] = {unit.x * transform.cosine_scale, unit.y * transform.sine_scale};
  }
  __syncthreads();
}

// A whole warp calls this. `load` gives a chunk's values.
template <class Load>
__device__ float norm_factor(const Transform& transform, const Load& load) {
  if (!transform.normalises) return 1;
  float squares = 0;
  for (int chunk = thread_lane(); chunk < transform.width / kChunkValues; chunk += kWarpThreads) {
    const auto input = load(chunk);
    for (const float value : input.values) squares += value * value;
  }
  return rsqrtf(warp_sum(squares) / static_cast<float>(transform.width) + transform.norm_epsilon);
}

template <class Element>
__device__ Chunk transformed(const Transform& transform, const float2* rotations, float factor,
                             int chunk, Unpacked<Element> input) {
#pragma unroll
  for (int index = 0; index < kChunkValues; index += 2) {
    const int channel = chunk * kChunkValues + index;
    float first = input.values[index] * factor;
    float second = input.values[index + 1] * factor;
    if (transform.norm_weight != nullptr) {
      first *= transform.norm_weight[channel];
      second *= transform.norm_weight[channel + 1];
    }
    if (channel >= transform.first_turned()) {
      const float2 turn = rotations[(channel - transform.first_turned()) / 2];
      const float turned = first * turn.x - second * turn.y;
      second = second * turn.x + first * turn.y;
      first = turned;
    }
    input.values[index] = first;
    input.values[index + 1] = second;
  }
  return input.pack();
}

struct RotateParams {
  Strided<Chunk> rows;
  Indices positions;
  int heads;
  Transform transform;
};

template <class Element>
__global__ void __launch_bounds__(kThreads)
    rotate_kernel(const __grid_constant__ RotateParams params) {
  __shared__ float2 rotations[kWidestRow / 2];
  const Transform& transform = params.transform;
  const std::int64_t token = blockIdx.x;
  fill_rotations(transform, params.positions[token], rotations);

  const int first_chunk = transform.normalises ? 0 : transform.first_turned() / kChunkValues;
  const int first_head = static_cast<int>(blockIdx.y) * kHeadsPerBlock;
  const int end_head = min(first_head + kHeadsPerBlock, params.heads);
  for (int head = first_head + threadIdx.x / kWarpThreads; head < end_head; head += kWarps) {
    Chunk* row = params.rows.at(token, head);
    const auto load = [row](int chunk) { return Unpacked<Element>(row[chunk]); };
    const float factor = norm_factor(transform, load);
    for (int chunk = first_chunk + thread_lane(); chunk < transform.width / kChunkValues;
         chunk += kWarpThreads) {
      row[chunk] = transformed(transform, rotations, factor, chunk, load(chunk));
    }
  }
}

__global__ void __launch_bounds__(kThreads) list_kernel(const __grid_constant__ SlotLists lists) {
  lists.fill(static_cast<int>(blockIdx.x), static_cast<int>(threadIdx.x), kThreads);
}

__global__ void __launch_bounds__(kThreads)
    store_state_kernel(const __grid_constant__ CompressArgs args) {
  const int token = static_cast<int>(blockIdx.x);
  const int slot = args.state_slot(token, 0);
  if (!args.is_in_state(slot)) {
    if (slot >= 0 && threadIdx.x == 0) report(args.fault, FaultKind::slot, token, slot);
    return;
  }
  const auto* values = reinterpret_cast<const Chunk*>(args.values + token * args.values_bytes);
  const auto* gates = reinterpret_cast<const Chunk*>(args.gates + token * args.gates_bytes);
  auto* row = reinterpret_cast<Chunk*>(args.state.at_slot(slot).row);
  const int chunks = chunks_of(args.state.layout.latent);
  for (int chunk = threadIdx.x; chunk < chunks; chunk += kThreads) {
    row[chunk] = values[chunk];
    row[chunks + chunk] = gates[chunk];
  }
}

// The whole block calls this. It tells whether the group and its row lie in their caches.
__device__ bool check_group(const CompressArgs& args, int token) {
  bool is_sound = args.new_slots[token] < args.cache.slots();
  if (!is_sound && threadIdx.x == 0) {
    report(args.fault, FaultKind::slot, token, args.new_slots[token]);
  }
  for (int age = threadIdx.x; age < args.members(token); age += kThreads) {
    if (const int slot = args.state_slot(token, age); !args.is_in_state(slot)) {
      report(args.fault, FaultKind::slot, token, slot);
      is_sound = false;
    }
  }
  return __syncthreads_and(is_sound) != 0;
}

// A softmax-weighted mean that takes its terms one by one.
struct WeightedMean {
  float largest = std::numeric_limits<float>::lowest();
  float total = 0;
  float sum = 0;

  __device__ void add(float logit, float value) {
    const float new_largest = fmaxf(largest, logit);
    const float kept = __expf(largest - new_largest);
    const float weight = __expf(logit - new_largest);
    total = total * kept + weight;
    sum = sum * kept + weight * value;
    largest = new_largest;
  }
};

template <class Element>
__device__ void pool(const CompressArgs& args, int token, float* pooled) {
  const int members = args.members(token);
  const int gates_offset = args.state.layout.latent.values / 2;
  for (int channel = 2 * threadIdx.x; channel < args.transform.width; channel += 2 * kThreads) {
    WeightedMean even, odd;
#pragma unroll 8
    for (int age = 0; age < members; ++age) {
      const int own = args.first_channel(age) + channel;
      const std::byte* row = args.state.at_slot(args.state_slot(token, age)).row;
      const auto* pairs = reinterpret_cast<const std::uint32_t*>(row) + own / 2;
      const float2 values = unpack_pair<Element>(pairs[0]);
      const float2 gates = unpack_pair<Element>(pairs[gates_offset]);
      even.add(gates.x + args.bias(age)[own], values.x);
      odd.add(gates.y + args.bias(age)[own + 1], values.y);
    }
    pooled[channel] = even.sum / even.total;
    pooled[channel + 1] = odd.sum / odd.total;
  }
}

template <class Element>
__global__ void __launch_bounds__(kThreads)
    write_row_kernel(const __grid_constant__ CompressArgs args) {
  __shared__ float2 rotations[kWidestRow / 2];
  __shared__ float pooled[kWidestRow];
  const int token = static_cast<int>(blockIdx.x);
  if (args.new_slots[token] < 0 || !check_group(args, token)) return;
  const Transform& transform = args.transform;
  pool<Element>(args, token, pooled);
  fill_rotations(transform, args.group_start(token), rotations);  // Its barrier serves both.
  if (threadIdx.x >= kWarpThreads) return;

  const float* const row = pooled;
  const auto load = [row](int chunk) {
    Unpacked<Element> input(Chunk{});
#pragma unroll
    for (int index = 0; index < kChunkValues; ++index) {
      input.values[index] = row[chunk * kChunkValues + index];
    }
    return input;
  };
  const float factor = norm_factor(transform, load);
  const RowWriter<Element> writer(args.cache, args.cache.at_slot(args.new_slots[token]));
  const int lane = thread_lane();
  const int latent_chunks = chunks_of(args.cache.layout.latent);
#pragma unroll 1
  for (int chunk = lane; chunk - lane < latent_chunks; chunk += kWarpThreads) {
    Chunk result{};
    if (chunk < latent_chunks)
      result = transformed(transform, rotations, factor, chunk, load(chunk));
    writer.store_latent(chunk, result);
  }
#pragma unroll 1
  for (int index = lane; index < chunks_of(args.cache.layout.rope); index += kWarpThreads) {
    const int chunk = latent_chunks + index;
    const Chunk result = transformed(transform, rotations, factor, chunk, load(chunk));
    writer.store_rope(2 * index, {result.x, result.y});
    writer.store_rope(2 * index + 1, {result.z, result.w});
  }
}

LaunchShape block_per_token(std::int64_t tokens, std::int64_t blocks_each = 1) {
  return {dim3(static_cast<unsigned>(tokens), static_cast<unsigned>(blocks_each)), dim3(kThreads)};
}

class CudaCompressorOps final : public CompressorOps {
 public:
  void load() const override {
    load_kernel(rotate_kernel<__nv_bfloat16>);
    load_kernel(rotate_kernel<__half>);
    load_kernel(list_kernel);
    load_kernel(store_state_kernel);
    load_kernel(write_row_kernel<__nv_bfloat16>);
    load_kernel(write_row_kernel<__half>);
  }

  void rotate(const RotateArgs& args, Stream stream) const override {
    const RotateParams params{.rows = Strided<Chunk>(args.rows),
                              .positions = Indices(args.positions),
                              .heads = static_cast<int>(args.rows.shape[1]),
                              .transform = args.transform};
    const auto kernel =
        args.rows.dtype == DType::bfloat16 ? rotate_kernel<__nv_bfloat16> : rotate_kernel<__half>;
    const int blocks_each = (params.heads + kHeadsPerBlock - 1) / kHeadsPerBlock;
    launch(kernel, block_per_token(args.rows.shape[0], blocks_each), params, stream);
  }

  void list(const SlotLists& lists, Stream stream) const override {
    launch(list_kernel, block_per_token(lists.tokens), lists, stream);
  }

  void compress(const CompressArgs& args, Stream stream) const override {
    launch(store_state_kernel, block_per_token(args.tokens), args, stream);
    const auto kernel =
        args.dtype == DType::bfloat16 ? write_row_kernel<__nv_bfloat16> : write_row_kernel<__half>;
    launch(kernel, block_per_token(args.tokens), args, stream);
  }
};

}  // namespace
}  // namespace gpu

const CompressorOps& cuda_compressor_ops() {
  static const gpu::CudaCompressorOps ops;
  return ops;
}

}  // namespace latentia::detail
