#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "backends/interface/host_ops.hpp"
#include "backends/reference/cache_rows.hpp"
#include "backends/reference/elements.hpp"
#include "backends/reference/kernels.hpp"

namespace latentia::detail {
namespace reference {
namespace {

void append_token(const AppendArgs& args, std::int64_t token, FaultWord* fault) {
  const std::int64_t slot = get_integer(args.slots, token);
  if (slot < 0) return;
  if (slot >= args.cache.slots()) return report(fault, FaultKind::slot, token, slot);
  store_token(args.cache, args.cache.at_slot(static_cast<int>(slot)), at(args.latent, token),
              at(args.rope, token));
}

// As in the models' own code, the normalised value is rounded before it meets the weight.
void normalise(const TensorView& row, const FusedAppendArgs& args) {
  const std::int64_t size = row.shape[0];
  double squares = 0;
  for (std::int64_t index = 0; index < size; ++index) squares += get(row, index) * get(row, index);
  const double root_mean = std::sqrt(squares / static_cast<double>(size) + args.norm_epsilon);
  for (std::int64_t index = 0; index < size; ++index) {
    set(row, index, rounded(get(row, index) / root_mean, row.dtype) * get(args.norm_weight, index));
  }
}

// As in the models' own code, the angle is a float32 product.
void rotate(const TensorView& row, std::int64_t position, const FusedAppendArgs& args) {
  if (args.rotary_style == RotaryStyle::none) return;
  const bool interleaved = args.rotary_style == RotaryStyle::interleaved;
  const std::int64_t pairs = row.shape[0] / 2;
  for (std::int64_t pair = 0; pair < pairs; ++pair) {
    const double angle =
        static_cast<float>(position) * static_cast<float>(get(args.inverse_frequencies, pair));
    const double cosine = std::cos(angle) * args.rotary_scale;
    const double sine = std::sin(angle) * args.rotary_scale;
    const std::int64_t first = interleaved ? 2 * pair : pair;
    const std::int64_t second = interleaved ? first + 1 : first + pairs;
    const double x = get(row, first);
    const double y = get(row, second);
    set(row, first, x * cosine - y * sine);
    set(row, second, y * cosine + x * sine);
  }
}

// As on a GPU, a stored value times its scale is a float32 product.
void gather_row(const GatherArgs& args, StoredToken stored, std::int64_t row) {
  std::int64_t first = 0;
  for (const TensorView& part : {at(args.latent, row), at(args.rope, row)}) {
    for (std::int64_t index = 0; index < part.shape[0]; ++index) {
      set(part, index, rounded(stored_value(args.cache, stored, first + index), DType::float32));
    }
    first += part.shape[0];
  }
}

void gather_request(const GatherArgs& args, std::int64_t request, const RequestRows& rows,
                    const RequestRows& owned, FaultWord* fault) {
  const std::int64_t page_size = args.cache.page_size;
  const TensorView pages = at(args.block_table, request);
  const std::int64_t start = get_integer(args.starts, request);
  for (std::int64_t row = owned.begin; row < owned.end; ++row) {
    const std::int64_t key = start + row - rows.begin;
    if (start < 0 || key / page_size >= pages.shape[0]) {
      return report(fault, FaultKind::kv_len, request, start < 0 ? start : start + rows.size());
    }
    const std::int64_t page = get_integer(pages, key / page_size);
    if (page < 0 || page >= args.cache.pages) {
      report(fault, FaultKind::page, request, page);
      continue;
    }
    gather_row(args, args.cache.token(page, key % page_size), row);
  }
}

// A request with bad metadata is left as it is.
void keep_accepted_keys(const KeepAcceptedArgs& args, std::int64_t request, FaultWord* fault) {
  const auto accepted = static_cast<std::uint64_t>(get_integer(args.accepted, request));
  if (accepted == 0) return;
  const std::int64_t page_size = args.cache.page_size;
  const TensorView pages = at(args.block_table, request);
  const std::int64_t start = get_integer(args.starts, request);
  const std::int64_t end = start + static_cast<std::int64_t>(std::bit_width(accepted));
  if (start < 0 || end > pages.shape[0] * page_size) {
    return report(fault, FaultKind::kv_len, request, start < 0 ? start : end);
  }
  for (std::int64_t key = start; key < end; ++key) {
    const std::int64_t page = get_integer(pages, key / page_size);
    if (page < 0 || page >= args.cache.pages) return report(fault, FaultKind::page, request, page);
  }
  const auto row = [&](std::int64_t key) {
    return args.cache.token(get_integer(pages, key / page_size), key % page_size);
  };
  for (std::int64_t key = start, kept = start; key < end; ++key) {
    if ((accepted >> (key - start) & 1) != 0) copy_token(args.cache, row(key), row(kept++));
  }
}

void merge_row(const MergeArgs& args, std::int64_t token, std::int64_t head) {
  const double lse_a = get(at(args.lse_a, token), head);
  const double lse_b = get(at(args.lse_b, token), head);
  const TensorView a = at(args.out_a, token, head);
  const TensorView b = at(args.out_b, token, head);
  const TensorView out = at(args.out, token, head);
  double lse = -std::numeric_limits<double>::infinity();
  if (std::isinf(lse_a) && std::isinf(lse_b)) {
    fill(out, 0);
  } else if (std::isinf(lse_a) || std::isinf(lse_b)) {
    copy(std::isinf(lse_a) ? b : a, out);
    lse = std::isinf(lse_a) ? lse_b : lse_a;
  } else {
    lse = std::max(lse_a, lse_b) + std::log1p(std::exp(-std::abs(lse_a - lse_b)));
    const double weight_a = std::exp(lse_a - lse);
    const double weight_b = std::exp(lse_b - lse);
    for (std::int64_t index = 0; index < out.shape[0]; ++index) {
      set(out, index, weight_a * get(a, index) + weight_b * get(b, index));
    }
  }
  set(at(args.lse, token), head, lse);
}

class Ops final : public HostOps {
 public:
  void append(const AppendArgs& args, FaultWord* fault, Stream /*stream*/) const override {
    for (std::int64_t token = 0; token < args.slots.shape[0]; ++token) {
      append_token(args, token, fault);
    }
  }

  void fused_append(const FusedAppendArgs& args, FaultWord* fault,
                    Stream /*stream*/) const override {
    for (std::int64_t token = 0; token < args.positions.shape[0]; ++token) {
      const std::int64_t position = get_integer(args.positions, token);
      normalise(at(args.append.latent, token), args);
      rotate(at(args.append.rope, token), position, args);
      for (std::int64_t head = 0; head < args.q_rope.shape[1]; ++head) {
        rotate(at(args.q_rope, token, head), position, args);
      }
      append_token(args.append, token, fault);
    }
  }

  void gather(const GatherArgs& args, FaultWord* fault, Stream /*stream*/) const override {
    const std::int64_t total = args.latent.shape[0];
    for (std::int64_t row = 0; row < total; ++row) {
      fill(at(args.latent, row), 0);
      fill(at(args.rope, row), 0);
    }
    RequestRows owned;
    for (std::int64_t request = 0; request < args.starts.shape[0]; ++request) {
      const auto rows = request_rows(args.kv_indptr, request, total, FaultKind::kv_indptr, fault);
      owned = rows.owned(total, owned.end);
      gather_request(args, request, rows, owned, fault);
    }
  }

  void keep_accepted(const KeepAcceptedArgs& args, FaultWord* fault,
                     Stream /*stream*/) const override {
    for (std::int64_t request = 0; request < args.starts.shape[0]; ++request) {
      keep_accepted_keys(args, request, fault);
    }
  }

  void merge(const MergeArgs& args, Stream /*stream*/) const override {
    for (std::int64_t token = 0; token < args.out.shape[0]; ++token) {
      for (std::int64_t head = 0; head < args.out.shape[1]; ++head) merge_row(args, token, head);
    }
  }
};

}  // namespace
}  // namespace reference

const DeviceOps& reference_ops() {
  static const reference::Ops ops;
  return ops;
}

}  // namespace latentia::detail
