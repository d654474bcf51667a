#include "dispatch/preferences.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

namespace latentia::detail {
namespace {

// The smallest tile whose blocks share their loads of the keys.
constexpr int kSharingTileRows = 128;

}  // namespace

std::optional<double> Measurement::slowdown(std::string_view kernel, std::string_view other) const {
  const auto times = microseconds.find(kernel);
  const auto other_times = microseconds.find(other);
  if (times == microseconds.end() || other_times == microseconds.end()) return std::nullopt;
  return std::transform_reduce(
      times->second.begin(), times->second.end(), other_times->second.begin(), 0.0,
      [](double first, double second) { return std::max(first, second); }, std::divides());
}

std::vector<Measurement> measurements_for(const std::vector<Measurement>& all, Operation operation,
                                          const Config& config) {
  const bool decode = operation == Operation::decode;
  const int key_dim = (decode ? config.latent_dim : config.nope_dim) + config.rope_dim;
  const int value_dim = decode ? config.latent_dim : config.value_dim;
  std::vector<Measurement> found;
  if (config.batch_invariant) return found;
  std::ranges::copy_if(all, std::back_inserter(found), [&](const Measurement& measured) {
    const bool same_setup = measured.cache_format == config.cache_format &&
                            measured.page_size == config.page_size &&
                            measured.fp8_products == config.fp8_products;
    return measured.operation == operation && measured.key_dim == key_dim &&
           measured.value_dim == value_dim && (!decode || same_setup);
  });
  return found;
}

const Measurement* nearest(const std::vector<Measurement>& measurements, std::int64_t rows,
                           int requests) {
  const auto distance = [requests](const Measurement& measured) {
    const double ratio =
        static_cast<double>(std::max(measured.requests, 1)) / std::max(requests, 1);
    return std::pair(measured.rows, std::max(ratio, 1 / ratio));
  };
  const Measurement* best = nullptr;
  for (const Measurement& measured : measurements) {
    if (measured.operation == Operation::decode && measured.rows < rows) continue;
    if (best == nullptr || distance(measured) < distance(*best)) best = &measured;
  }
  return best;
}

TileRank tile_rank(int tile_rows, std::int64_t rows) {
  if (tile_rows == 0) return {};
  if (tile_rows >= rows) return {0, tile_rows, 0};
  if (tile_rows < kSharingTileRows) return {2, -tile_rows, 0};
  if (rows > kMostRowsToFit) return {1, tile_rows, 0};
  const auto padding = static_cast<int>((tile_rows - rows % tile_rows) % tile_rows);
  return {1, padding, -tile_rows};
}

}  // namespace latentia::detail
