// What only the C++ API can show: allocation, and views that PyTorch cannot make.
#include "latentia/attention.hpp"

#include <gtest/gtest.h>

#include <atomic>
#include <cmath>
#include <cstdlib>
#include <new>
#include <vector>

#include "api/arguments.hpp"

namespace {
std::atomic<int> allocations = 0;
}

void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes == 0 ? 1 : bytes)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

namespace latentia {
namespace {

constexpr Config kConfig{.heads = 2, .softmax_scale = 0.1, .dtype = DType::float32, .page_size = 4};

// Lends tensors that all start at the same values.
template <class Element, DType kDType>
struct Values {
  std::vector<Element> data;
  TensorView operator()(std::initializer_list<std::int64_t> shape) {
    return dense_view(data.data(), kDType, {}, shape);
  }
};
using Floats = Values<float, DType::float32>;
using Integers = Values<std::int32_t, DType::int32>;

TEST(Attention, NoCallAllocatesOnceItIsBuilt) {
  for (const KernelReport& kernel : explain(kConfig, {})) {
    if (kernel.verdict == Verdict::unsupported) continue;
    Attention attention(kConfig, {}, {.backend = kernel.name});
    const Tensor cache = attention.new_cache(1);
    Floats ones{std::vector(4096, 1.F)};
    Floats out{std::vector(4096, 0.F)};
    Floats rope{std::vector(4096, 0.F)};
    Floats lse{std::vector(4, 0.F)};
    Integers counting{{0, 1}};
    Integers indptr{{0, 2}};
    Integers two{{2}};
    const Output absorbed{out({2, 2, 512}), lse({2, 2})};
    const Output expanded{out({2, 2, 128}), lse({2, 2})};

    const int before = allocations;
    attention.append(cache, ones({2, 512}), ones({2, 64}), counting({2}));
    attention.gather(cache, counting({1, 1}), counting({1}), indptr({2}), out({2, 512}),
                     rope({2, 64}));
    attention.plan(indptr({2}), two({1}), counting({1, 1}), {.max_q_len = 2});
    attention.decode(ones({2, 2, 512}), ones({2, 2, 64}), cache, absorbed);
    const float decode_lse = lse.data[3];
    attention.prefill(ones({2, 2, 192}), ones({2, 2, 128}), ones({2, 64}), ones({2, 2, 128}),
                      indptr({2}), indptr({2}), expanded);
    merge(expanded, expanded, expanded);
    attention.check();
    EXPECT_EQ(allocations, before) << kernel.name;

    EXPECT_NEAR(decode_lse, 57.6 + std::log(2), 1e-4) << kernel.name;
    EXPECT_NEAR(lse.data[3], 19.2 + std::log(4), 1e-4) << kernel.name;
    EXPECT_NEAR(out.data[0], 1, 1e-6) << kernel.name;
  }
}

// Three keys of ones, and two tokens that each see two of them.
void expect_options_work(const Config& config, const std::string& kernel) {
  Attention attention(config, {}, {.backend = kernel});
  const Tensor rows = attention.new_cache(1);
  Floats half{{0.5F}};
  const bool scaled = config.cache_format == CacheFormat::fp8;
  const CacheView cache{rows, scaled ? std::optional(half({})) : std::nullopt};
  Floats ones{std::vector(4096, 1.F)};
  Floats out{std::vector(4096, 0.F)};
  Floats tree_lse{std::vector(4, 0.F)};
  Floats sparse_lse{std::vector(4, 0.F)};
  Integers counting{{0, 1, 2}};
  Integers indptr{{0, 2}};
  Integers three{{3}};
  Integers indices{{0, -1, 1, 1, 1, -1}};
  Values<std::int64_t, DType::int64> masks{{0b01, 0b10}};
  Values<std::int64_t, DType::int64> accepted{{0b101}};
  const TensorView q_latent = ones({2, config.heads, config.latent_dim});
  const TensorView q_rope = ones({2, config.heads, config.rope_dim});
  const TensorView result = out({2, config.heads, config.latent_dim});

  const int before = allocations;
  attention.append(cache, ones({3, config.latent_dim}), ones({3, config.rope_dim}), counting({3}));
  attention.plan(indptr({2}), three({1}), counting({1, 1}), {.tree_mask = masks({2})});
  attention.decode(q_latent, q_rope, cache, {result, tree_lse({2, 2})});
  attention.keep_accepted(rows, counting({1, 1}), counting({1}), accepted({1}));
  attention.sparse(q_latent, q_rope, cache, indices({2, 3}), {result, sparse_lse({2, 2})});
  attention.check();
  EXPECT_EQ(allocations, before);

  const double lse = config.softmax_scale * (config.latent_dim + config.rope_dim) + std::log(2);
  EXPECT_NEAR(tree_lse.data[3], lse, 1e-4);
  EXPECT_NEAR(sparse_lse.data[3], lse, 1e-4);
  EXPECT_NEAR(out.data[0], 1, 1e-6);
}

// Odd sizes leave fp8_block's scales unaligned, which UBSan would see.
TEST(Attention, NorDoTreesAndSparseAttentionInAnyFormat) {
  Config config = kConfig;
  config.latent_dim = 131;
  config.rope_dim = 5;
  for (const CacheFormat format : {CacheFormat::native, CacheFormat::fp8, CacheFormat::fp8_block}) {
    config.cache_format = format;
    for (const KernelReport& kernel : explain(config, {})) {
      if (kernel.operation != Operation::decode || kernel.verdict == Verdict::unsupported) continue;
      SCOPED_TRACE(kernel.name + " " + std::string(name_of(format)));
      expect_options_work(config, kernel.name);
    }
  }
}

TEST(Arguments, AnFp8BlockCacheIsAlignedAsItsRowsAllow) {
  constexpr Device kGpu{DeviceType::cuda, 0};
  alignas(16) std::array<std::uint8_t, 16> memory{};
  const auto check = [&](int latent_dim, int offset) {
    const Config config{.latent_dim = latent_dim, .cache_format = CacheFormat::fp8_block};
    const TensorView view =
        dense_view(&memory.at(offset), DType::uint8, kGpu, {2, 64, cache_row_bytes(config)});
    return detail::Arguments(kGpu, config.dtype)
        .cache("cache", view, detail::format_of(config.cache_format), detail::layout_of(config),
               config.page_size, true)
        .layout.tensor_width();
  };
  EXPECT_EQ(check(512, 0), 656);
  EXPECT_THROW(check(512, 8), Error);
  EXPECT_EQ(check(256, 8), 392);
  EXPECT_THROW(check(256, 4), Error);
}

TEST(Arguments, RefuseViewsThatNoKernelCouldRead) {
  const detail::Arguments arguments({}, DType::float32);
  Floats values{std::vector(64, 0.F)};
  const auto accepts = [&](const TensorView& view) {
    try {
      arguments.input("x", view, {"[*, 8]", {detail::kAnySize, 8}});
      return true;
    } catch (const Error&) {
      return false;
    }
  };
  const TensorView good = values({4, 8});
  EXPECT_TRUE(accepts(good));
  EXPECT_FALSE(accepts({}));
  EXPECT_FALSE(accepts({nullptr, good.dtype, {}, 2, good.shape, good.strides}));
  EXPECT_FALSE(accepts({good.data, good.dtype, {}, 9, good.shape, good.strides}));
  EXPECT_FALSE(accepts({good.data, good.dtype, {}, 2, {-4, 8}, good.strides}));
  EXPECT_FALSE(accepts({good.data, good.dtype, {}, 2, good.shape, {-8, 1}}));
  EXPECT_FALSE(accepts({static_cast<char*>(good.data) + 1, good.dtype, {}, 2, good.shape, {8, 1}}));
}

TEST(Arguments, AGpuNeedsAlignedRowsButNoStrideThatIsNeverUsed) {
  constexpr Device kGpu{DeviceType::cuda, 0};
  const detail::Arguments arguments(kGpu, DType::bfloat16);
  alignas(16) std::array<std::uint16_t, 64> memory{};
  const auto check = [&](int offset, std::int64_t rows, std::int64_t stride) {
    const TensorView view{&memory.at(offset), DType::bfloat16, kGpu, 2, {rows, 8}, {stride, 1}};
    return arguments.input("x", view, {"[*, 8]", {detail::kAnySize, 8}}).strides[0];
  };
  EXPECT_EQ(check(8, 2, 24), 24);
  EXPECT_THROW(check(4, 2, 24), Error);
  EXPECT_THROW(check(0, 2, 12), Error);
  EXPECT_EQ(check(0, 1, 13) % 8, 0);
  EXPECT_EQ(check(1, 0, 13) % 8, 0);
}

}  // namespace
}  // namespace latentia
