#include <algorithm>

#include "backends/hopper/decode.hpp"
#include "backends/hopper/decode_narrow.cuh"
#include "backends/hopper/decode_wide.cuh"
#include "core/message.hpp"

namespace latentia::detail {
namespace hopper {
namespace {

constexpr int kBlockRows = 64;  // The most that one block attends.

struct KernelCode {
  void (*function)(PagedDecodeParams);
  int threads;
  std::size_t shared_bytes;
};

template <class Element, int kLatentDim>
KernelCode code_for_rows(int rows) {
  const auto describe = []<class Kernel>(void (*function)(PagedDecodeParams), Kernel) {
    return KernelCode{function, Kernel::kThreads, sizeof(typename Kernel::Shared)};
  };
  switch (rows) {
    case 16:
      return describe(decode_narrow<Element, kLatentDim, 16>,
                      NarrowDecode<Element, kLatentDim, 16>{});
    case 32:
      return describe(decode_narrow<Element, kLatentDim, 32>,
                      NarrowDecode<Element, kLatentDim, 32>{});
    default:
      return describe(decode_wide<Element, kLatentDim>, WideDecode<Element, kLatentDim>{});
  }
}

KernelCode code_for(const Config& config, int rows) {
  const auto for_element = [&]<class Element>(Element) {
    return config.latent_dim == 512 ? code_for_rows<Element, 512>(rows)
                                    : code_for_rows<Element, 256>(rows);
  };
  return config.dtype == DType::bfloat16 ? for_element(__nv_bfloat16{}) : for_element(__half{});
}

WorkShape work_shape(int rows, const DeviceInfo& device) {
  const int partitions =
      std::clamp(device.multiprocessors / ceil_div(rows, kBlockRows), 1, WorkShape::kMaxPartitions);
  // With few rows a piece costs its bytes, so it pays to cut inside a tile. With many it costs
  // whole tiles of arithmetic.
  if (rows < kBlockRows) {
    constexpr int kQuantum = 32;
    return {rows, partitions, kQuantum, 2 * rows / kQuantum};
  }
  return {rows, partitions, kTileKeys, 2};
}

class HopperDecode final : public DecodeKernel {
 public:
  HopperDecode(const KernelContext& context, int rows)
      : shape_(work_shape(rows, context.device)),
        planner_(context, shape_),
        code_(code_for(context.config, rows)),
        tile_panels_(context.config.latent_dim / kPanelColumns + 1) {
    load_kernel(code_.function, code_.shared_bytes);
  }

  void plan(const Batch& batch, Stream stream) override { planner_.plan(batch, stream); }

  void decode(const Batch& batch, const DecodeArgs& args, Stream stream) override {
    const int gang_blocks = ceil_div(shape_.unit_rows, kBlockRows);
    PagedDecodeParams params{.decode = planner_.params(batch, args), .gang_blocks = gang_blocks};
    params.has_cache_map = describe_cache(args.cache, params.cache_map);
    params.cluster_blocks = params.has_cache_map && gang_blocks % 2 == 0 ? 2 : 1;
    launch(code_.function,
           {.blocks = dim3(gang_blocks, shape_.partitions),
            .threads = code_.threads,
            .shared_bytes = code_.shared_bytes,
            .cluster_blocks = params.cluster_blocks,
            .start_early = true},
           params, stream);
    planner_.finish(params.decode, stream);
  }

 private:
  // False where no group of keys could be a box: it takes eight keys of a page, in whole panels.
  bool describe_cache(const TensorView& cache, CUtensorMap& map) const {
    const std::int64_t pages = cache.shape[0];
    const std::int64_t page_size = cache.shape[1];
    const std::int64_t row = cache.shape[2];
    if (pages == 0 || page_size < kGroupRows || row % kPanelColumns != 0) return false;
    // A missing rotary panel lies outside the tensor, and so reads as zeros.
    map = encoder_.encode(cache.data, {{kPanelColumns, 1, kPanelColumns},
                                       {page_size, cache.strides[1], kGroupRows},
                                       {row / kPanelColumns, kPanelColumns, tile_panels_},
                                       {pages, cache.strides[0], 1}});
    return true;
  }

  WorkShape shape_;
  DecodePlanner planner_;
  KernelCode code_;
  int tile_panels_;
  TensorMapEncoder encoder_;
};

std::optional<std::string> refusal(const Config& config, const DeviceInfo& device) {
  if (device.compute_capability != 90) return "it needs a Hopper GPU (compute capability 9.0)";
  if (config.dtype == DType::float32) return "dtype is float32; it takes bfloat16 or float16";
  if (config.latent_dim != 256 && config.latent_dim != 512) {
    return message("latent_dim is ", config.latent_dim, "; it takes 256 or 512");
  }
  if (config.rope_dim > kPanelColumns || config.rope_dim % 8 != 0) {
    return message("rope_dim is ", config.rope_dim, "; it takes multiples of 8 from 0 to 64");
  }
  if (config.batch_invariant) return "batch_invariant is set; it cuts keys to suit the batch";
  return std::nullopt;
}

template <int kRows>
DecodeEntry entry(std::string_view name) {
  return {.name = name,
          .backend = "hopper",
          .refusal = refusal,
          .scratch_bytes =
              [](const Config& config, const DeviceInfo& device) {
                return DecodePlanner::scratch_bytes(config, work_shape(kRows, device));
              },
          .create = [](const KernelContext& context) -> std::unique_ptr<DecodeKernel> {
            return std::make_unique<HopperDecode>(context, kRows);
          }};
}

}  // namespace
}  // namespace hopper

std::vector<DecodeEntry> hopper_decode_entries() {
  using hopper::entry;
  return {entry<16>("hopper_decode_16"),   entry<32>("hopper_decode_32"),
          entry<64>("hopper_decode_64"),   entry<128>("hopper_decode_128"),
          entry<192>("hopper_decode_192"), entry<256>("hopper_decode_256")};
}

}  // namespace latentia::detail
