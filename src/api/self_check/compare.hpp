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

// An LSE may be off by `absolute` + `relative` * |LSE|.
struct LseBound {
  double absolute;
  double relative;
};
constexpr LseBound kExactLseBound{0.002, 0.0001};
// For queries that are e4m3 values. FP8 tensor cores add a score's terms in less than float32.
constexpr LseBound kFp8ScoresLseBound{0.02, 0.005};

// Holds two dense host tensors to a bound on an LSE. `what` names one of their values.
void require_close_logs(const char* what, const TensorView& got, const TensorView& exact,
                        LseBound bound = kExactLseBound);

}  // namespace latentia::detail::checking
