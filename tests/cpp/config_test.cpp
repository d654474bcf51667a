#include "latentia/config.hpp"

#include <gtest/gtest.h>

#include "latentia/error.hpp"

namespace latentia {
namespace {

TEST(Config, HeadsAndScaleAreRequired) {
  EXPECT_THROW(validate({.heads = 16}), Error);
  EXPECT_THROW(validate({.softmax_scale = 0.1}), Error);
  EXPECT_NO_THROW(validate({.heads = 16, .softmax_scale = 0.1}));
}

TEST(Config, Fp8ProductsNeedAnFp8Cache) {
  Config config{.heads = 16, .softmax_scale = 0.1, .fp8_products = true};
  EXPECT_THROW(validate(config), Error);
  config.cache_format = CacheFormat::fp8;
  EXPECT_NO_THROW(validate(config));
}

TEST(Config, RowBytesFollowTheFormat) {
  EXPECT_EQ(cache_row_bytes({}), 1152);
  EXPECT_EQ(cache_row_bytes({.dtype = DType::float32}), 2304);
  EXPECT_EQ(cache_row_bytes({.cache_format = CacheFormat::fp8}), 576);
  EXPECT_EQ(cache_row_bytes({.cache_format = CacheFormat::fp8_block}), 656);
}

}  // namespace
}  // namespace latentia
