// Comparing a result with the reference's. NaN fails every comparison.
#pragma once

#include "latentia/tensor.hpp"

namespace latentia::detail::checking {

// The norm of the differences over the norm of the exact values.
class RelativeError {
 public:
  void add(double got, double exact) {
    error_ += (got - exact) * (got - exact);
    norm_ += exact * exact;
  }
  // Two dense host tensors of one shape.
  void add(const TensorView& got, const TensorView& exact);

  // Throws for NaN, and for any difference from values that are all zero.
  [[nodiscard]] double value() const;

 private:
  double error_ = 0;
  double norm_ = 0;
};

void require_within(double error, double bound);

// Holds two dense host tensors to the bound on an LSE. `what` names one of their values.
void require_close_logs(const char* what, const TensorView& got, const TensorView& exact);

}  // namespace latentia::detail::checking
