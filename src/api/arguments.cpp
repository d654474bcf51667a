#include "api/arguments.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <span>

#include "base/message.hpp"

namespace latentia::detail {
namespace {

constexpr std::int64_t kGpuAlignment = 16;

std::span<const std::int64_t> shape_of(const TensorView& view) {
  return std::span(view.shape).first(view.rank);
}

std::string list_of(std::span<const std::int64_t> sizes) {
  std::string text;
  for (const std::int64_t size : sizes) {
    append_item(text, size == kAnySize ? "*" : std::to_string(size));
  }
  return "[" + text + "]";
}

std::string strides_of(const TensorView& view) {
  return list_of(std::span(view.strides).first(view.rank));
}

bool is_empty(const TensorView& view) { return std::ranges::count(shape_of(view), 0) != 0; }

std::int64_t misalignment(const void* data, std::int64_t alignment) {
  return static_cast<std::int64_t>(std::bit_cast<std::uintptr_t>(data) & (alignment - 1));
}

TensorView with_sane_strides(TensorView view) {
  const bool empty = is_empty(view);
  if (empty) view.data = nullptr;
  std::int64_t next = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    if (empty || view.shape[axis] == 1) view.strides[axis] = next;
    const std::int64_t extent = std::max(next, view.shape[axis] * view.strides[axis]);
    next = (extent + kGpuAlignment - 1) & -kGpuAlignment;
  }
  return view;
}

void require_dense(const char* name, const TensorView& view) {
  if (view.strides[view.rank - 1] != 1) {
    fail(name, " has strides ", strides_of(view), "; its last axis must be dense (stride 1)");
  }
}

void require_aligned_rows(const char* name, const TensorView& view,
                          std::int64_t alignment = kGpuAlignment) {
  const std::int64_t bytes = element_bytes(view.dtype);
  if (const std::int64_t offset = misalignment(view.data, alignment); offset != 0) {
    fail(name, " starts ", offset, " bytes past a multiple of ", alignment,
         "; on a GPU, rows must be aligned to ", alignment, " bytes");
  }
  for (int axis = 0; axis + 1 < view.rank; ++axis) {
    if (view.strides[axis] * bytes % alignment != 0) {
      fail(name, " has strides ", strides_of(view), "; on a GPU, rows must be aligned to ",
           alignment, " bytes (", alignment / bytes, " elements)");
    }
  }
  if (view.shape[view.rank - 1] * bytes % alignment != 0) {
    fail(name, " has rows of ", view.shape[view.rank - 1], " values; on a GPU that must be a",
         " multiple of ", alignment / bytes);
  }
}

// A page with planes is one block of bytes, which only its first axis can place.
void require_whole_pages(const char* name, const TensorView& view, const Format& format) {
  if (is_empty(view)) return;
  if (view.shape[1] > 1 && view.strides[1] != view.shape[2]) {
    fail(name, " has strides ", strides_of(view), "; in cache_format '", format.name,
         "' a page is stored as a whole, so the second must be ", view.shape[2]);
  }
  if (view.device.type != DeviceType::cuda) return;
  const std::int64_t alignment = std::gcd(kGpuAlignment, view.shape[1] * view.shape[2]);
  if (misalignment(view.data, alignment) != 0 || view.strides[0] % alignment != 0) {
    fail(name, " has strides ", strides_of(view), " and starts ",
         misalignment(view.data, alignment), " bytes past a multiple of ", alignment,
         "; on a GPU, its pages must be aligned to ", alignment, " bytes");
  }
}

// Elements cannot overlap if each axis has a stride beyond all that the axes with smaller strides
// can reach.
void require_no_overlap(const char* name, const TensorView& view) {
  if (is_empty(view)) return;
  for (int axis = 0; axis < view.rank; ++axis) {
    std::int64_t reach = 0;
    for (int inner = 0; inner < view.rank; ++inner) {
      if (inner != axis && view.strides[inner] <= view.strides[axis]) {
        reach += (view.shape[inner] - 1) * view.strides[inner];
      }
    }
    if (view.shape[axis] > 1 && view.strides[axis] <= reach) {
      fail(name, " has shape ", list_of(shape_of(view)), " and strides ", strides_of(view),
           "; it is written to, so its elements must not overlap");
    }
  }
}

}  // namespace

TensorView Arguments::strided(const char* name, const TensorView& view, DType dtype,
                              const Shape& shape) const {
  if (view.rank < 0 || view.rank > TensorView::kMaxRank) {
    fail(name, " has rank ", view.rank, "; it must be ", shape.spelling);
  }
  const auto fits = [](std::int64_t size, std::int64_t wanted) {
    return wanted == kAnySize ? size >= 0 : size == wanted;
  };
  if (!std::ranges::equal(shape_of(view), shape.sizes, fits)) {
    fail(name, " has shape ", list_of(shape_of(view)), "; it must be ", shape.spelling, " = ",
         list_of(shape.sizes));
  }
  if (view.dtype != dtype) {
    fail(name, " has dtype ", name_of(view.dtype), "; it must be ", name_of(dtype));
  }
  if (view.device != device_) {
    fail(name, " is on ", name_of(view.device), "; it must be on ", name_of(device_));
  }
  const TensorView sane = with_sane_strides(view);
  if (sane.data == nullptr && !is_empty(sane)) fail(name, " has elements but no memory");
  if (misalignment(sane.data, element_bytes(dtype)) != 0) {
    fail(name, " is not aligned to its ", element_bytes(dtype), "-byte elements");
  }
  for (int axis = 0; axis < sane.rank; ++axis) {
    if (sane.strides[axis] < 0) {
      fail(name, " has a stride of ", sane.strides[axis], "; none may be negative");
    }
    if (dtype != DType::uint8) {  // Kernels count everything but bytes in 32 bits.
      require_at_most(name, sane.shape[axis], "entries on one axis", "the limit", kMaxInt32);
    }
  }
  return sane;
}

TensorView Arguments::plain(const char* name, const TensorView& view, DType dtype,
                            const Shape& shape) const {
  const TensorView sane = strided(name, view, dtype, shape);
  require_dense(name, sane);
  return sane;
}

TensorView Arguments::plain_output(const char* name, const TensorView& view, DType dtype,
                                   const Shape& shape) const {
  const TensorView sane = plain(name, view, dtype, shape);
  require_no_overlap(name, sane);
  return sane;
}

TensorView Arguments::indptr(const char* name, const TensorView& view, int max_batch) const {
  const TensorView sane = plain(name, view, DType::int32, {"[B + 1]", {kAnySize}});
  if (sane.shape[0] == 0) fail(name, " is empty; it must be [B + 1], so [0] for no requests");
  require_at_most(name, sane.shape[0] - 1, "requests", "max_batch", max_batch);
  return sane;
}

TensorView Arguments::input(const char* name, const TensorView& view, const Shape& shape) const {
  const TensorView sane = plain(name, view, dtype_, shape);
  if (device_.type == DeviceType::cuda) require_aligned_rows(name, sane);
  return sane;
}

TensorView Arguments::output(const char* name, const TensorView& view, const Shape& shape) const {
  const TensorView sane = input(name, view, shape);
  require_no_overlap(name, sane);
  return sane;
}

TensorView Arguments::indices(const char* name, const TensorView& view, std::int64_t tokens) const {
  if (view.dtype != DType::int32 && view.dtype != DType::int64) {
    fail(name, " has dtype ", name_of(view.dtype), "; it must be int32 or int64");
  }
  return plain(name, view, view.dtype, {"[T]", {tokens}});
}

TensorView Arguments::lse(const char* name, const TensorView& view, const TensorView& out) const {
  return strided(name, view, DType::float32, {"[T, heads]", {out.shape[0], out.shape[1]}});
}

TensorView Arguments::lse_output(const char* name, const TensorView& view,
                                 const TensorView& out) const {
  const TensorView sane = lse(name, view, out);
  require_no_overlap(name, sane);
  return sane;
}

TensorView Arguments::bytes(const char* name, const TensorView& view, std::int64_t needed) const {
  const TensorView sane = plain(name, view, DType::uint8, {"[bytes]", {kAnySize}});
  if (sane.shape[0] < needed) {
    fail(name, " has ", sane.shape[0], " bytes; this config needs ", needed);
  }
  return sane;
}

Cache Arguments::cache(const char* name, const TensorView& view, const Format& format,
                       const CacheLayout& layout, std::int64_t page_size, bool written) const {
  const DType dtype = layout.tensor_dtype();
  const bool holds_bytes = dtype == DType::uint8;
  if (!holds_bytes && view.dtype == DType::uint8) {
    fail(name, " has one-byte elements, but cache_format is '", format.name, "'; it must be ",
         name_of(dtype));
  }
  if (holds_bytes && view.dtype != DType::uint8) {
    fail(name, " has dtype ", name_of(view.dtype), ", but cache_format is '", format.name,
         "'; it must be uint8 or float8_e4m3fn");
  }
  const char* spelling = holds_bytes               ? "[pages, page_size, cache_row_bytes]"
                         : layout.rope.values == 0 ? "[pages, page_size, width]"
                                                   : "[pages, page_size, latent_dim + rope_dim]";
  TensorView sane =
      plain(name, view, dtype, {spelling, {kAnySize, page_size, layout.tensor_width()}});
  if (sane.shape[1] == 0) fail(name, " has pages of no rows; its page size must be 1 or more");
  if (layout.has_planes()) {
    require_whole_pages(name, sane, format);
    sane.strides[1] = sane.shape[2];
  } else if (device_.type == DeviceType::cuda) {
    // A row with two block scales is an odd multiple of 8 bytes long, so dense rows are aligned to
    // only 8.
    const bool odd = layout.blocks != 0 && layout.token_bytes() % kGpuAlignment != 0;
    require_aligned_rows(name, sane, odd ? kGpuAlignment / 2 : kGpuAlignment);
  }
  if (written) require_no_overlap(name, sane);
  require_at_most(name, sane.shape[1], "rows in a page", "the limit", kMaxInt32);
  require_at_most(name, sane.shape[0], "pages", "the limit", kMaxInt32 / sane.shape[1]);
  return {sane, layout};
}

const float* Arguments::scale(const std::optional<TensorView>& view, const Format& format) const {
  if (format.scaling != Scaling::per_cache) {
    if (view)
      fail("scale was given, but cache_format is '", format.name, "'; only 'fp8' takes one");
    return nullptr;
  }
  if (!view) {
    fail("scale is missing; cache_format '", format.name,
         "' needs a float32 tensor of one element");
  }
  TensorView one = *view;
  if (one.rank >= 0 && one.rank <= TensorView::kMaxRank &&
      std::ranges::count(shape_of(one), 1) == one.rank) {
    one = dense_view(one.data, one.dtype, one.device, {1});
  }
  return static_cast<const float*>(plain("scale", one, DType::float32, {"one element", {1}}).data);
}

Output Arguments::result(const Output& given, const Shape& shape) const {
  const TensorView out = output("out", given.out, shape);
  return {out, lse_output("lse", given.lse, out)};
}

void require_at_most(const char* name, std::int64_t count, const char* what, const char* limit_name,
                     std::int64_t limit) {
  if (count > limit) fail(name, " has ", count, " ", what, "; ", limit_name, " is ", limit);
}

void require_pages(std::int64_t pages, int page_size) {
  const std::int64_t most = kMaxInt32 / page_size;
  if (pages < 0 || pages > most) fail("pages is ", pages, "; it must be from 0 to ", most);
}

}  // namespace latentia::detail
