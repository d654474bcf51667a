#include "backends/cuda/ptx/launch.cuh"
#include "tools/read.hpp"

namespace latentia::detail {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsPerThread = 4;
constexpr int kBlockChunks = kThreads * kLoadsPerThread;

struct ReadParams {
  const uint4* chunks;
  std::int64_t count;
};

__device__ unsigned sink;

__global__ void __launch_bounds__(kThreads) read_kernel(const ReadParams params) {
  const std::int64_t first = std::int64_t{blockIdx.x} * kBlockChunks + threadIdx.x;
  unsigned digest = 0;
#pragma unroll
  for (int load = 0; load < kLoadsPerThread; ++load) {
    const std::int64_t index = first + load * kThreads;
    const uint4 chunk = index < params.count ? __ldg(params.chunks + index) : uint4{};
    digest ^= chunk.x ^ chunk.y ^ chunk.z ^ chunk.w;
  }
  // Almost never true, but the compiler cannot know that, so the loads stay.
  if (digest == 0x9e3779b9U) sink = digest;
}

}  // namespace

void read_on_gpu(const void* memory, std::int64_t bytes, Stream stream) {
  const std::int64_t count = bytes / static_cast<std::int64_t>(sizeof(uint4));
  if (count == 0) return;
  const auto blocks = static_cast<unsigned>((count + kBlockChunks - 1) / kBlockChunks);
  gpu::launch(read_kernel, {.blocks = blocks, .threads = kThreads},
              ReadParams{static_cast<const uint4*>(memory), count}, stream);
}

}  // namespace latentia::detail
