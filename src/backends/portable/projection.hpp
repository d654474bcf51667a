// Products of a few tokens' rows with a layer's weights. Arguments arrive validated.
#pragma once

#include <optional>

#include "backends/interface/entry.hpp"

namespace latentia::detail {

struct Projection {
  TensorView weights;  // [H, N, K]. The last axis is dense or, if transposed, the one before it.
  std::optional<TensorView> bias;  // [N]
  TensorView out;                  // [T, H, N]

  [[nodiscard]] bool is_transposed() const { return weights.strides[2] != 1; }
};

// Transposed weights come with no bias, no norm and no second projection.
struct ProjectionArgs {
  TensorView rows;                        // [T, H, K]
  std::optional<TensorView> norm_weight;  // [K]. With it, the rows are RMS-normalised first.
  float norm_epsilon = 0;
  Projection first;
  std::optional<Projection> second;
};

// Both expect their GPU to be the current one.
void load_projection_kernels(const DeviceInfo& device);
void launch_projection(const ProjectionArgs& args, const DeviceInfo& device, Stream stream);

}  // namespace latentia::detail
