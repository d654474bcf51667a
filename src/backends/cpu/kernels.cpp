#include "backends/cpu/kernels.hpp"

#include <numbers>
#include <type_traits>
#include <utility>

#include "backends/cpu/access.hpp"
#include "backends/cpu/processor.hpp"
#include "backends/cpu/scheduler.hpp"
#include "base/message.hpp"

namespace latentia::detail {
namespace cpu {
namespace {

Row cache_key(const std::byte* row, const Config& config) {
  return {.content = row,
          .rope = row + rope_offset(config.cache_format, config.dtype, config.latent_dim),
          .value = row};
}

class PagedKeys final : public KeySource {
 public:
  PagedKeys(const Batch& batch, const TensorView& cache, const KernelContext& context)
      : pages_{cache, batch.block_table}, lengths_(batch.kv_lens), context_(context) {}

  [[nodiscard]] int count(int request) const override {
    const int length = element<std::int32_t>(lengths_, request);
    if (length > context_.config.max_context) {
      report(context_.fault, FaultKind::kv_len, request, length);
      return 0;
    }
    return pages_.check(request, 0, length, context_.fault) ? length : 0;
  }

  void locate(int request, int /*head*/, KeyBlock& block) const override {
    for (int i = 0; i < block.count; ++i) {
      block.rows[i] = cache_key(pages_.row(request, block.first + i), context_.config);
    }
  }

 private:
  PagedCache pages_;
  const TensorView& lengths_;
  const KernelContext& context_;
};

// Each token is a request, whose keys are the slots of its list.
class ListedKeys final : public KeySource {
 public:
  ListedKeys(const SparseArgs& args, const KernelContext& context)
      : cache_(args.decode.cache), indices_(args.indices), context_(context) {}

  [[nodiscard]] int count(int /*token*/) const override {
    return static_cast<int>(indices_.shape[1]);
  }

  void locate(int token, int /*head*/, KeyBlock& block) const override {
    const int page_size = context_.config.page_size;
    block.count = 0;
    for (int position = block.first; position < block.end; ++position) {
      const int slot = element<std::int32_t>(indices_, token, position);
      if (slot >= cache_.shape[0] * page_size) {
        report(context_.fault, FaultKind::slot, token, slot);
      } else if (slot >= 0) {
        block.rows[block.count++] =
            cache_key(address(cache_, slot / page_size, slot % page_size), context_.config);
      }
    }
  }

 private:
  const TensorView& cache_;
  const TensorView& indices_;
  const KernelContext& context_;
};

class DenseKeys final : public KeySource {
 public:
  DenseKeys(const PrefillArgs& args, FaultWord* fault) : args_(args), fault_(fault) {}

  [[nodiscard]] int count(int request) const override {
    const auto range = checked_range(args_.kv_indptr, request, args_.k_nope.shape[0],
                                     FaultKind::kv_indptr, fault_);
    return range ? range->end - range->begin : 0;
  }

  void locate(int request, int head, KeyBlock& block) const override {
    const std::int64_t first = element<std::int32_t>(args_.kv_indptr, request) + block.first;
    for (int i = 0; i < block.count; ++i) {
      block.rows[i] = {.content = address(args_.k_nope, first + i, head),
                       .rope = address(args_.k_rope, first + i),
                       .value = address(args_.v, first + i, head)};
    }
  }

 private:
  const PrefillArgs& args_;
  FaultWord* fault_;
};

HeadShape head_shape(const Variant& variant, const Config& config, bool absorbed) {
  return {.dtype = config.dtype,
          .content_dim = absorbed ? config.latent_dim : config.nope_dim,
          .rope_dim = config.rope_dim,
          .value_dim = absorbed ? config.latent_dim : config.value_dim,
          .value_is_content = absorbed,
          .scale = static_cast<float>(config.softmax_scale * std::numbers::log2e),
          .key_format = absorbed ? config.cache_format : CacheFormat::native,
          .in_pairs = variant.bfloat16_only};
}

class Decode final : public DecodeKernel {
 public:
  using Interface = DecodeKernel;
  static constexpr bool kAbsorbed = true;

  Decode(const Variant& variant, const KernelContext& context)
      : context_(context),
        scheduler_(*variant.instructions, head_shape(variant, context.config, true), context) {}

  // Cutting up the work costs too little to be worth keeping.
  void plan(const Batch& /*batch*/, Stream /*stream*/) override {}

  void decode(const Batch& batch, const DecodeArgs& args, Stream /*stream*/) override {
    const PagedKeys keys(batch, args.cache, context_);
    scheduler_.run({args.q_latent, args.q_rope, batch.q_indptr, args.out, args.lse, batch.causal,
                    keys, batch.tree_mask, key_scale(args)});
  }

  // A plan keeps nothing in the scratch, so this may use it.
  void sparse(const SparseArgs& args, Stream /*stream*/) override {
    const DecodeArgs& step = args.decode;
    const ListedKeys keys(args, context_);
    scheduler_.run({.q_content = step.q_latent,
                    .q_rope = step.q_rope,
                    .out = step.out,
                    .lse = step.lse,
                    .causal = false,
                    .keys = keys,
                    .key_scale = key_scale(step)});
  }

 private:
  static float key_scale(const DecodeArgs& args) { return args.scale != nullptr ? *args.scale : 1; }

  KernelContext context_;
  Scheduler scheduler_;
};

class Prefill final : public PrefillKernel {
 public:
  using Interface = PrefillKernel;
  static constexpr bool kAbsorbed = false;

  Prefill(const Variant& variant, const KernelContext& context)
      : fault_(context.fault),
        scheduler_(*variant.instructions, head_shape(variant, context.config, false), context) {}

  void prefill(const PrefillArgs& args, Stream /*stream*/) override {
    TensorView q_rope = args.q;
    if (q_rope.data != nullptr) q_rope.data = address(args.q, 0) + row_bytes(args.k_nope);
    const DenseKeys keys(args, fault_);
    scheduler_.run({args.q, q_rope, args.q_indptr, args.out, args.lse, args.causal, keys});
  }

 private:
  FaultWord* fault_;
  Scheduler scheduler_;
};

std::optional<std::string> refusal(const Variant& variant, bool reads_cache, const Config& config,
                                   const DeviceInfo& device) {
  if (device.device.type != DeviceType::cpu) {
    return message("device is ", name_of(device.device), "; it must be cpu");
  }
  if (!variant.is_available) return message("this processor lacks ", variant.features);
  if (variant.bfloat16_only && config.dtype != DType::bfloat16) {
    return message("dtype is ", name_of(config.dtype), "; it must be bfloat16");
  }
  // Rounding a scaled value to bfloat16 would miss the error bound at large logits.
  if (variant.bfloat16_only && reads_cache && config.cache_format != CacheFormat::native) {
    return message("cache_format is '", name_of(config.cache_format), "'; it must be 'native'");
  }
  return std::nullopt;
}

template <class Kernel, std::size_t kIndex>
KernelEntry<typename Kernel::Interface> entry() {
  return {
      .name = Kernel::kAbsorbed ? variants()[kIndex].decode_name : variants()[kIndex].prefill_name,
      .backend = "cpu",
      .refusal =
          [](const Config& config, const DeviceInfo& device) {
            return refusal(variants()[kIndex], Kernel::kAbsorbed, config, device);
          },
      .scratch_bytes =
          [](const Config& config, const DeviceInfo& device) {
            return Scheduler::scratch_bytes(
                head_shape(variants()[kIndex], config, Kernel::kAbsorbed), device);
          },
      .create = [](const KernelContext& context) -> std::unique_ptr<typename Kernel::Interface> {
        return std::make_unique<Kernel>(variants()[kIndex], context);
      }};
}

template <class Kernel, std::size_t... kIndices>
auto entries(std::index_sequence<kIndices...> /*variants*/) {
  return std::vector{entry<Kernel, kIndices>()...};
}

}  // namespace
}  // namespace cpu

std::vector<DecodeEntry> cpu_decode_entries() {
  return cpu::entries<cpu::Decode>(std::make_index_sequence<cpu::kVariantCount>());
}

std::vector<PrefillEntry> cpu_prefill_entries() {
  return cpu::entries<cpu::Prefill>(std::make_index_sequence<cpu::kVariantCount>());
}

}  // namespace latentia::detail
