// Host tensors of any dtype, read and written as doubles.
#pragma once

#include <cstdint>
#include <span>

#include "base/fault.hpp"
#include "base/request_rows.hpp"
#include "latentia/tensor.hpp"

namespace latentia::detail::reference {

// view[index]: one axis fewer.
TensorView at(const TensorView& view, std::int64_t index);
// view[first][second]
TensorView at(const TensorView& view, std::int64_t first, std::int64_t second);
// row[start : start + size]
TensorView slice(const TensorView& row, std::int64_t start, std::int64_t size);

// Element `index` of a view with one axis.
double get(const TensorView& row, std::int64_t index);
std::int64_t get_integer(const TensorView& row, std::int64_t index);
void set(const TensorView& row, std::int64_t index, double value);

// Whole dense rows.
void read(const TensorView& row, std::span<double> values);
void fill(const TensorView& row, double value);
void copy(const TensorView& from, const TensorView& to);

// The nearest value of `dtype`, ties to even.
double rounded(double value, DType dtype);

void report(FaultWord* fault, FaultKind kind, std::int64_t index, std::int64_t value);

// A request's range. Unless it lies within `rows`, a fault of `kind` is reported.
RequestRows request_rows(const TensorView& indptr, std::int64_t request, std::int64_t rows,
                         FaultKind kind, FaultWord* fault);

}  // namespace latentia::detail::reference
