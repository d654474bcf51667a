#include "api/self_check/indexer_trial.hpp"

#include <algorithm>
#include <array>

#include "backends/reference/elements.hpp"
#include "backends/reference/kernels.hpp"
#include "base/message.hpp"

namespace latentia::detail::checking {
namespace {

// The requests are: a long one, one whose tokens see about top_k keys, one without keys, one with
// fewer keys than queries, and one without queries. A row of padding follows them.
constexpr std::array kQIndptr{0, 1, 6, 7, 9, 9};
constexpr int kTokens = 10;
constexpr int kMostQueries = 5;
constexpr int kLargestRatio = 4;

std::vector<std::int32_t> key_counts(const IndexerConfig& config) {
  const int top_k = std::min(config.top_k, kMaxGpuTopK);
  return {2 * top_k + 700, top_k + 2, 0, 1, 9};
}

// The same values as e4m3.
TensorView encoded(Arena& host, const TensorView& q) {
  constexpr std::array<std::uint8_t, 5> kCodes{0xc0, 0xb8, 0x00, 0x38, 0x40};  // -2 to 2
  const TensorView codes = host.poisoned(DType::uint8, {q.shape[0], q.shape[1], q.shape[2]});
  const std::span<std::byte> bytes = bytes_of(codes);
  const TensorView values = dense_view(q.data, q.dtype, {}, {std::ssize(bytes)});
  for (std::int64_t index = 0; index < std::ssize(bytes); ++index) {
    bytes[index] = std::byte{kCodes.at(static_cast<int>(reference::get(values, index)) + 2)};
  }
  return codes;
}

}  // namespace

IndexerTrial::IndexerTrial(const IndexerConfig& config, const DeviceInfo& device,
                           const DeviceOps& ops)
    : config_(config),
      device_(device),
      ops_(ops),
      keys_(key_counts(config)),
      paging_(host_, keys_, config.page_size),
      k_(small_integers(config.dtype, {std::ssize(paging_.slots), config.dim})),
      q_(small_integers(config.dtype, {kTokens, config.heads, config.dim})),
      weights_(small_integers(DType::float32, {kTokens, config.heads})) {
  // The trial has limits of its own, since the caller's may be smaller than its step.
  config_.max_batch = static_cast<int>(keys_.size());
  config_.max_tokens = kTokens;
  config_.max_context = (keys_.front() + 1) * kLargestRatio;
  // Every third key gets another scale.
  for (std::int64_t key = 0; key < k_.shape[0]; key += 3)
    reference::set(reference::at(k_, key), 0, 8);
}

TensorView IndexerTrial::small_integers(DType dtype, std::initializer_list<std::int64_t> shape) {
  const TensorView tensor = host_.poisoned(dtype, shape);
  const TensorView values =
      dense_view(tensor.data, dtype, {}, {tensor.shape[0] * tensor.strides[0]});
  std::uniform_int_distribution draw(-2, 2);
  for (std::int64_t index = 0; index < values.shape[0]; ++index)
    reference::set(values, index, draw(engine_));
  return tensor;
}

std::vector<std::int32_t> IndexerTrial::run(const IndexerEntry& entry, const DeviceInfo& device,
                                            const DeviceOps& ops, int ratio) {
  Arena arena(ops, device.device);
  const Cache cache = HostCache(host_, config_, paging_.pages).upload(arena);
  ops.append({cache, arena.copy_of(k_),
              dense_view(nullptr, config_.dtype, device.device, {k_.shape[0], 0}),
              arena.copy_of(host_.int32s(paging_.slots))},
             arena.fault(), nullptr);

  std::vector<std::int32_t> lengths;
  for (const int keys : keys_) lengths.push_back(keys * ratio + ratio / 2);
  const IndexerBatch batch{
      .q_indptr = arena.copy_of(host_.int32s({kQIndptr.begin(), kQIndptr.end()})),
      .kv_lens = arena.copy_of(host_.int32s(lengths)),
      .block_table = arena.copy_of(paging_.block_table),
      .max_q_len = kMostQueries,
      .ratio = ratio};
  // The picks start as zeros, because rows of -1 that were never written would pass for empty ones.
  const TensorView picked = dense_view(arena.zeroed(sizeof(std::int32_t) * kTokens * config_.top_k),
                                       DType::int32, device.device, {kTokens, config_.top_k});
  const SelectArgs args{.q = arena.copy_of(ratio > 1 ? encoded(host_, q_) : q_),
                        .weights = arena.copy_of(weights_),
                        .keys = cache,
                        .picked = picked,
                        .slots = ratio > 1};
  const auto kernel = entry.create(
      {config_, device, arena.zeroed(entry.scratch_bytes(config_, device)), arena.fault()});
  auto& indexer = static_cast<IndexerKernel&>(*kernel);
  indexer.plan(batch, nullptr);
  indexer.select(batch, args, nullptr);

  std::vector<std::int32_t> picks = arena.values_of<std::int32_t>(picked);
  arena.require_no_fault();
  for (auto row = picks.begin(); row != picks.end(); row += config_.top_k) {
    std::sort(row, std::find(row, row + config_.top_k, -1));
  }
  return picks;
}

KernelCheck IndexerTrial::judge(const IndexerEntry& entry) {
  KernelCheck check{std::string(entry.traits.name), Operation::indexer};
  for (const int ratio : {1, kLargestRatio}) {
    std::vector<std::int32_t>& exact = exact_[ratio];
    if (exact.empty())
      exact = run(reference_indexer_entry(), reference_ops().info(0), reference_ops(), ratio);
    try {
      const std::vector<std::int32_t> picks = run(entry, device_, ops_, ratio);
      const auto wrong = std::ranges::mismatch(picks, exact).in1;
      if (wrong == picks.end()) continue;
      fail("at a ratio of ", ratio, ", token ", (wrong - picks.begin()) / config_.top_k,
           " got the wrong keys");
    } catch (const Error& error) {
      check.failure = error.what();
      break;
    }
  }
  return check;
}

}  // namespace latentia::detail::checking
