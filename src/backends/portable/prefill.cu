// The host's side of portable prefill: which sizes exist, and how a call is cut into blocks.
#include <algorithm>
#include <array>

#include "backends/cuda/ptx/launch.cuh"
#include "backends/portable/kernels.hpp"
#include "backends/portable/prefill_kernel.cuh"
#include "backends/portable/support.hpp"

namespace latentia::detail {
namespace gpu::portable {
namespace {

constexpr int kGroupHeads = 8;
constexpr int kResidentBlocks = 2;
// A shorter split would spend more on its partial results than it saves.
constexpr int kFewestSplitKeys = 1024;

using Function = void (*)(PrefillParams);

struct Variant {
  int nope, rope, value;
  int rows, shared_bytes;
  Function bfloat16, float16;
};

template <int kNope, int kRope, int kValue>
constexpr Variant variant() {
  using Block = PrefillBlock<__nv_bfloat16, kNope, kRope, kValue>;
  static_assert(Block::kSharedBytes <= kSharedBytesLimit);
  return {kNope,
          kRope,
          kValue,
          Block::kRows,
          Block::kSharedBytes,
          prefill_kernel<Block>,
          prefill_kernel<PrefillBlock<__half, kNope, kRope, kValue>>};
}

const Variant* find_variant(const Config& config) {
  static constexpr std::array kVariants{variant<128, 64, 128>(), variant<192, 64, 256>(),
                                        variant<64, 64, 128>(), variant<64, 32, 64>()};
  for (const Variant& variant : kVariants) {
    if (variant.nope == config.nope_dim && variant.rope == config.rope_dim &&
        variant.value == config.value_dim) {
      return &variant;
    }
  }
  return nullptr;
}

Refusal limits(const Config& config, const DeviceInfo& device) {
  if (auto reason = common_refusal(config, device)) return reason;
  if (find_variant(config) != nullptr) return std::nullopt;
  return message("(nope_dim, rope_dim, value_dim) is (", config.nope_dim, ", ", config.rope_dim,
                 ", ", config.value_dim,
                 "); it must be (128, 64, 128), (192, 64, 256), (64, 64, 128) or (64, 32, 64)");
}

// Keys are split only to fill the GPU once, which bounds the partial results. The count depends on
// the batch, so batch invariance rules it out.
std::int64_t most_split_blocks(const Config& config, const DeviceInfo& device) {
  return config.batch_invariant ? 0 : kResidentBlocks * device.multiprocessors;
}

std::size_t partial_rows(const Config& config, const DeviceInfo& device) {
  return most_split_blocks(config, device) * find_variant(config)->rows;
}

std::size_t scratch_bytes(const Config& config, const DeviceInfo& device) {
  return partial_rows(config, device) * (config.value_dim + 1) * sizeof(float);
}

class PortablePrefill final : public PrefillKernel {
 public:
  explicit PortablePrefill(const KernelContext& context)
      : context_(context), variant_(*find_variant(context.config)) {
    const bool bfloat16 = context.config.dtype == DType::bfloat16;
    attend_ = bfloat16 ? variant_.bfloat16 : variant_.float16;
    merge_ = bfloat16 ? prefill_merge_kernel<__nv_bfloat16> : prefill_merge_kernel<__half>;
    load_kernel(attend_, variant_.shared_bytes);
    load_kernel(merge_);
  }

  void prefill(const PrefillArgs& args, Stream stream) override {
    const Config& config = context_.config;
    const int tokens = static_cast<int>(args.q.shape[0]);
    const int requests = static_cast<int>(args.q_indptr.shape[0]) - 1;
    const int head_groups = ceil_div(config.heads, kGroupHeads);
    const PrefillGrid grid{.q_indptr = static_cast<const int*>(args.q_indptr.data),
                           .kv_indptr = static_cast<const int*>(args.kv_indptr.data),
                           .key_rows = args.k_nope.shape[0],
                           .tokens = tokens,
                           .requests = requests,
                           .places = place_count(tokens, requests, variant_.rows),
                           .group_heads = ceil_div(config.heads, head_groups),
                           .splits = choose_splits(tokens, requests, args.k_nope.shape[0]),
                           .fault = context_.fault};
    auto* partial_lse = reinterpret_cast<float*>(context_.scratch);
    const PrefillParams params{.grid = grid,
                               .q = Strided<const Chunk>(args.q),
                               .k_nope = Strided<const Chunk>(args.k_nope),
                               .k_rope = Strided<const Chunk>(args.k_rope),
                               .v = Strided<const Chunk>(args.v),
                               .out = Strided<Chunk>(args.out),
                               .lse = Strided<float>(args.lse),
                               .partial_out = partial_lse + partial_rows(config, context_.device),
                               .partial_lse = partial_lse,
                               .heads = config.heads,
                               .scale = static_cast<float>(config.softmax_scale) * kLog2OfE,
                               .causal = args.causal};
    const dim3 blocks(head_groups * grid.places * grid.splits * grid.group_heads);
    launch(attend_, {blocks, kPrefillThreads, static_cast<std::size_t>(variant_.shared_bytes)},
           params, stream);
    if (grid.splits > 1) {
      launch(merge_, {dim3(tokens, config.heads), config.value_dim / kChunkColumns}, params,
             stream);
    }
  }

 private:
  // From the sizes that the host can see: how the rows fall to requests changes only the speed.
  [[nodiscard]] int choose_splits(int tokens, int requests, std::int64_t keys) const {
    if (tokens == 0 || requests == 0) return 1;
    const int busy_requests = std::min(requests, tokens);
    const std::int64_t tiles = std::max(ceil_div(tokens, variant_.rows), busy_requests);
    const std::int64_t room =
        most_split_blocks(context_.config, context_.device) / (tiles * context_.config.heads);
    const std::int64_t worthwhile = keys / busy_requests / kFewestSplitKeys;
    return static_cast<int>(std::max<std::int64_t>(std::min(room, worthwhile), 1));
  }

  KernelContext context_;
  const Variant& variant_;
  Function attend_;
  Function merge_;
};

std::unique_ptr<PrefillKernel> create(const KernelContext& context) {
  return std::make_unique<PortablePrefill>(context);
}

}  // namespace
}  // namespace gpu::portable

std::vector<KernelEntry> portable_prefill_entries() {
  namespace portable = gpu::portable;
  return {{.traits = {.name = "portable_prefill",
                      .backend = "portable",
                      .operation = Operation::prefill,
                      .formats = kEveryFormat,
                      .features = {Feature::batch_invariant}},
           .limits = portable::limits,
           .scratch_bytes = portable::scratch_bytes,
           .create = portable::create}};
}

}  // namespace latentia::detail
