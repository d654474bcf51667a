#include "api/self_check/compare.hpp"

#include <cmath>

#include "backends/reference/elements.hpp"
#include "base/message.hpp"

namespace latentia::detail::checking {
namespace {

template <class Visit>
void for_each_pair(const TensorView& got, const TensorView& exact, Visit visit) {
  const std::int64_t size = exact.shape[0] * exact.strides[0];
  const TensorView left = dense_view(got.data, got.dtype, {}, {size});
  const TensorView right = dense_view(exact.data, exact.dtype, {}, {size});
  for (std::int64_t index = 0; index < size; ++index) {
    visit(reference::get(left, index), reference::get(right, index));
  }
}

}  // namespace

void RelativeError::add(const TensorView& got, const TensorView& exact) {
  for_each_pair(got, exact, [this](double left, double right) { add(left, right); });
}

double RelativeError::value() const {
  if (std::isnan(error_)) fail("its output holds NaN");
  if (norm_ == 0 && error_ != 0) fail("a row without keys is not zero");
  return norm_ == 0 ? 0 : std::sqrt(error_ / norm_);
}

void require_within(double error, double bound) {
  if (error > bound) fail("its relative error is ", error, ", and the limit is ", bound);
}

void require_close_logs(const char* what, const TensorView& got, const TensorView& exact,
                        LseBound bound) {
  for_each_pair(got, exact, [what, bound](double left, double right) {
    const double limit = bound.absolute + bound.relative * std::abs(right);
    if (std::isinf(right) ? left == right : std::abs(left - right) <= limit) return;
    fail("it gave ", what, " of ", left, " for ", right);
  });
}

}  // namespace latentia::detail::checking
