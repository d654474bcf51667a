// What the hosts of Hopper's decode and sparse attention share: a kernel for each size of unit.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "backends/hopper/decode/code.cuh"
#include "base/message.hpp"

namespace latentia::detail::hopper {

inline int block_rows(int unit_rows) { return std::min(unit_rows, kMostBlockRows); }
inline int gang_blocks(int unit_rows) { return unit_rows / block_rows(unit_rows); }

// With fewer rows memory is the limit, and the exact kernels are as fast.
inline bool rounds_products(const Config& config, int unit_rows) {
  return config.fp8_products && unit_rows >= kMostBlockRows;
}

inline WorkShape work_shape(const DeviceInfo& device, int rows) {
  const int partitions =
      std::clamp(device.multiprocessors / gang_blocks(rows), 1, WorkShape::kMaxPartitions);
  const int piece_cost = rows < kMostBlockRows ? 1 : 2;
  return {rows, partitions, kTileKeys, piece_cost};
}

template <class Params>
class TileKernel {
 public:
  TileKernel(const KernelCode<Params>& code, const WorkShape& shape)
      : code_(code), blocks_(gang_blocks(shape.unit_rows), shape.partitions) {
    load_kernel(code_.function, code_.shared_bytes);
  }

  void run(const Params& params, Stream stream) const {
    const LaunchShape shape{.blocks = blocks_,
                            .threads = code_.threads,
                            .shared_bytes = code_.shared_bytes,
                            .cluster_blocks = params.cluster_blocks,
                            .start_early = true};
    launch(code_.function, shape, params, stream);
  }

 private:
  KernelCode<Params> code_;
  dim3 blocks_;
};

template <class Params>
KernelCode<Params> code_for(const Config& config, int unit_rows) {
  const int rows = block_rows(unit_rows);
  if constexpr (Params::kIsSparse) {
    if (config.cache_format == CacheFormat::fp8_v4) return fp8_v4_code(rows);
  } else {
    if (rounds_products(config, rows)) return rounded_code(config);
  }
  if (config.cache_format != CacheFormat::native) return fp8_code<Params>(config, rows);
  return rows <= kMostSwappedRows ? swapped_code<Params>(config, rows) : wide_code<Params>(config);
}

inline Refusal size_limits(const Config& config) {
  const auto sizes = [&](std::string_view valid) {
    return message("(latent_dim, rope_dim) is (", config.latent_dim, ", ", config.rope_dim, "); ",
                   valid);
  };
  if (config.rope_in_value) {
    if (config.latent_dim != kV4LatentDim || config.rope_dim != kPanelColumns) {
      return sizes("with rope_in_value it takes (448, 64)");
    }
    if (config.dtype != DType::bfloat16)
      return "dtype is float16; with rope_in_value it takes bfloat16";
    if (config.cache_format == CacheFormat::native || config.cache_format == CacheFormat::fp8_v4) {
      return std::nullopt;
    }
    return message("cache_format is '", name_of(config.cache_format),
                   "'; with rope_in_value it takes 'native' or 'fp8_v4'");
  }
  if (config.cache_format == CacheFormat::fp8_v4) return "with 'fp8_v4' it needs rope_in_value";
  if (config.latent_dim != 256 && config.latent_dim != 512) {
    return message("latent_dim is ", config.latent_dim, "; it takes 256 or 512");
  }
  if (config.rope_dim > kPanelColumns || config.rope_dim % 8 != 0) {
    return message("rope_dim is ", config.rope_dim, "; it takes multiples of 8 from 0 to 64");
  }
  if (config.cache_format != CacheFormat::native &&
      (config.latent_dim != 512 || config.rope_dim != 64)) {
    return sizes("with an FP8 cache it takes (512, 64)");
  }
  return std::nullopt;
}

inline Refusal tile_limits(int rows, const Config& config, const DeviceInfo& device) {
  if (device.compute_capability != 90) return "it needs a Hopper GPU (compute capability 9.0)";
  if (config.dtype == DType::float32) return "dtype is float32; it takes bfloat16 or float16";
  if (Refusal reason = size_limits(config)) return reason;
  if (config.batch_invariant && config.cache_format == CacheFormat::native &&
      rows <= kMostSwappedRows) {
    return "batch_invariant is set, and on a 16-bit cache it rounds unlike the larger tiles";
  }
  if (config.batch_invariant && config.fp8_products && !rounds_products(config, rows)) {
    return "batch_invariant is set, and with fp8_products it rounds unlike the larger tiles";
  }
  return std::nullopt;
}

// `common` lacks only what depends on the size of the unit.
template <class Implementation>
std::vector<KernelEntry> tile_entries(const KernelTraits& common) {
  constexpr std::pair<std::string_view, int> kTiles[] = {
      {"hopper_decode_16", 16},   {"hopper_decode_32", 32},   {"hopper_decode_64", 64},
      {"hopper_decode_128", 128}, {"hopper_decode_192", 192}, {"hopper_decode_256", 256}};
  std::vector<KernelEntry> entries;
  for (const auto& tile : kTiles) {
    const int rows = tile.second;
    KernelEntry& entry = entries.emplace_back();
    entry.traits = common;
    entry.traits.name = tile.first;
    entry.traits.backend = "hopper";
    entry.traits.tile_rows = rows;
    entry.limits = std::bind_front(tile_limits, rows);
    entry.scratch_bytes = [rows](const Config& config, const DeviceInfo& device) {
      return Implementation::scratch_bytes(config, device, rows);
    };
    entry.create = [rows](const KernelContext& context) {
      return std::make_unique<Implementation>(context, rows);
    };
  }
  return entries;
}

}  // namespace latentia::detail::hopper
