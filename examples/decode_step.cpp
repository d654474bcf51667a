// One decode step for two requests, without Python. On a GPU the calls are the same, with views of
// device memory, a 16-bit dtype and a stream.
#include <cmath>
#include <cstdint>
#include <exception>
#include <iostream>
#include <latentia/attention.hpp>
#include <vector>

namespace {

namespace lt = latentia;

constexpr lt::Device kCpu{};

lt::TensorView view(std::vector<float>& values, std::initializer_list<std::int64_t> shape) {
  return lt::dense_view(values.data(), lt::DType::float32, kCpu, shape);
}

lt::TensorView view(std::vector<std::int32_t>& values, std::initializer_list<std::int64_t> shape) {
  return lt::dense_view(values.data(), lt::DType::int32, kCpu, shape);
}

bool run_step() {
  constexpr std::int64_t kHeads = 16;
  constexpr std::int64_t kLatent = 512;
  constexpr std::int64_t kRope = 64;
  lt::Attention attention(
      {.heads = kHeads, .softmax_scale = 0.135234, .dtype = lt::DType::float32, .page_size = 4},
      kCpu);
  const lt::Tensor cache = attention.new_cache(3);

  // Request 0 has five tokens, in pages 2 and 0. Request 1 has two, in page 1. Every latent value
  // of token n is n.
  std::vector<std::int32_t> slots{8, 9, 10, 11, 0, 4, 5};
  std::vector<float> latent;
  for (int token = 0; token < 7; ++token) {
    latent.insert(latent.end(), kLatent, static_cast<float>(token));
  }
  std::vector<float> rope(7 * kRope);
  attention.append(cache, view(latent, {7, kLatent}), view(rope, {7, kRope}), view(slots, {7}));

  std::vector<std::int32_t> q_indptr{0, 1, 2};
  std::vector<std::int32_t> kv_lens{5, 2};
  std::vector<std::int32_t> block_table{2, 0, 1, -1};
  attention.plan(view(q_indptr, {3}), view(kv_lens, {2}), view(block_table, {2, 2}));

  // A query of zeros weighs all keys alike, so each request gets the mean of its latents.
  std::vector<float> q_latent(2 * kHeads * kLatent);
  std::vector<float> q_rope(2 * kHeads * kRope);
  std::vector<float> out(2 * kHeads * kLatent);
  std::vector<float> lse(2 * kHeads);
  attention.decode(view(q_latent, {2, kHeads, kLatent}), view(q_rope, {2, kHeads, kRope}), cache,
                   {view(out, {2, kHeads, kLatent}), view(lse, {2, kHeads})});
  attention.check();

  std::cout << attention.explain() << "\nmeans: " << out.front() << ", " << out.back() << '\n';
  return std::abs(out.front() - 2) < 1e-5 && std::abs(out.back() - 5.5) < 1e-5;
}

}  // namespace

int main() {
  try {
    return run_step() ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
