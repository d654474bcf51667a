// Decoding on a GPU, as an engine does: one CUDA graph holds the append, the plan and the decode,
// and each step changes only what its tensors hold.
#include <cuda_runtime_api.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <latentia/attention.hpp>
#include <memory>
#include <stdexcept>
#include <vector>

namespace {

namespace lt = latentia;

constexpr lt::Device kGpu{lt::DeviceType::cuda, 0};
constexpr int kNoGpu = 77;  // Test runners take this exit status for a skip.

void require(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

lt::Tensor zeros(lt::DType dtype, std::initializer_list<std::int64_t> shape, cudaStream_t stream) {
  lt::TensorView view = lt::dense_view(nullptr, dtype, kGpu, shape);
  const std::size_t bytes = view.shape[0] * view.strides[0] * lt::element_bytes(dtype);
  require(cudaMalloc(&view.data, bytes));
  std::shared_ptr<void> memory(view.data, cudaFree);
  require(cudaMemsetAsync(view.data, 0, bytes, stream));
  return {view, memory};
}

// Sets a tensor's first values.
template <class Value>
void upload(const lt::TensorView& tensor, const std::vector<Value>& values, cudaStream_t stream) {
  require(cudaMemcpyAsync(tensor.data, values.data(), values.size() * sizeof(Value),
                          cudaMemcpyHostToDevice, stream));
  require(cudaStreamSynchronize(stream));
}

// A bfloat16 is the upper half of a float.
std::uint16_t to_bfloat16(float value) { return std::bit_cast<std::uint32_t>(value) >> 16; }
float to_float(std::uint16_t value) { return std::bit_cast<float>(std::uint32_t{value} << 16); }

bool decode_a_request() {
  constexpr int kHeads = 16, kLatent = 512, kRope = 64, kSteps = 100;
  lt::Attention attention({.heads = kHeads, .softmax_scale = 0.135234}, kGpu);
  attention.self_check();
  const lt::Tensor cache = attention.new_cache(2);
  cudaStream_t stream = nullptr;
  require(cudaStreamCreate(&stream));

  using enum lt::DType;
  const lt::Tensor latent = zeros(bfloat16, {1, kLatent}, stream);
  const lt::Tensor rope = zeros(bfloat16, {1, kRope}, stream);
  const lt::Tensor q_latent = zeros(bfloat16, {1, kHeads, kLatent}, stream);
  const lt::Tensor q_rope = zeros(bfloat16, {1, kHeads, kRope}, stream);
  const lt::Tensor out = zeros(bfloat16, {1, kHeads, kLatent}, stream);
  const lt::Tensor lse = zeros(float32, {1, kHeads}, stream);
  const lt::Tensor slots = zeros(int32, {1}, stream);
  const lt::Tensor q_indptr = zeros(int32, {2}, stream);
  const lt::Tensor kv_lens = zeros(int32, {1}, stream);
  const lt::Tensor block_table = zeros(int32, {1, 2}, stream);
  upload<std::int32_t>(q_indptr, {0, 1}, stream);
  upload<std::int32_t>(block_table, {0, 1}, stream);

  cudaGraph_t graph = nullptr;
  cudaGraphExec_t step = nullptr;
  require(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  attention.append(cache, latent, rope, slots, stream);
  attention.plan(q_indptr, kv_lens, block_table, {}, stream);
  attention.decode(q_latent, q_rope, cache, {out, lse}, stream);
  require(cudaStreamEndCapture(stream, &graph));
  require(cudaGraphInstantiate(&step, graph, 0));

  // Token n's latent starts with n. A query of zeros weighs all keys alike, and so gets their mean.
  for (int token = 0; token < kSteps; ++token) {
    upload<std::uint16_t>(latent, {to_bfloat16(static_cast<float>(token))}, stream);
    upload<std::int32_t>(slots, {token}, stream);
    upload<std::int32_t>(kv_lens, {token + 1}, stream);
    require(cudaGraphLaunch(step, stream));
  }
  attention.check();

  std::uint16_t mean = 0;
  require(cudaMemcpy(&mean, out.data, sizeof mean, cudaMemcpyDeviceToHost));
  require(cudaGraphExecDestroy(step));
  require(cudaGraphDestroy(graph));
  require(cudaStreamDestroy(stream));
  std::cout << attention.decode_kernel() << " gives a mean of " << to_float(mean) << '\n';
  return std::abs(to_float(mean) - (kSteps - 1) / 2.0F) <= 0.25F;  // One step of bfloat16.
}

}  // namespace

int main() {
  if (int gpus = 0; cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) {
    std::cerr << "This example needs a GPU.\n";
    return kNoGpu;
  }
  try {
    return decode_a_request() ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
