#include "api/overlap.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "base/message.hpp"

namespace latentia::detail {
namespace {

// Up to `most` steps of `bytes` each.
struct Axis {
  std::int64_t bytes = 0;
  std::int64_t most = 0;
};

// Count a's indices up from its first byte, and b's down from its last. They meet at a shared byte
// exactly if their steps add up to the distance between those two, and this searches for such
// steps.
class MeetingSearch {
 public:
  MeetingSearch(const TensorView& a, const TensorView& b) {
    for (const TensorView* view : {&a, &b}) {
      const std::int64_t element = element_bytes(view->dtype);
      add({1, element - 1});
      for (int axis = 0; axis < view->rank; ++axis) {
        add({view->strides[axis] * element, view->shape[axis] - 1});
      }
    }
  }

  bool covers(std::int64_t distance) {
    // An axis whose steps leave no gaps in a finer one's reach only lengthens that one.
    const std::span all = std::span(axes_).first(count_);
    std::ranges::sort(all, {}, &Axis::bytes);
    std::size_t kept = 0;
    for (const Axis axis : all) {
      Axis& finer = axes_[std::max<std::size_t>(kept, 1) - 1];
      if (kept > 0 && axis.bytes % finer.bytes == 0 && axis.bytes / finer.bytes <= finer.most + 1) {
        finer.most += axis.bytes / finer.bytes * axis.most;
      } else {
        axes_[kept++] = axis;
      }
    }
    return covers(distance, all.first(kept));
  }

 private:
  void add(Axis axis) {
    if (axis.bytes > 0 && axis.most > 0) axes_[count_++] = axis;
  }

  // Slices of one tensor leave a choice or two on each axis. Views whose strides are so unrelated
  // that the search runs out of tries are taken to overlap.
  // NOLINTNEXTLINE(misc-no-recursion)
  bool covers(std::int64_t distance, std::span<const Axis> axes) {
    if (axes.empty()) return distance == 0;
    const Axis coarsest = axes.back();
    const std::span finer = axes.first(axes.size() - 1);
    std::int64_t reach = 0;
    for (const Axis axis : finer) reach += axis.bytes * axis.most;
    for (std::int64_t steps = std::min(distance / coarsest.bytes, coarsest.most);
         steps >= 0 && distance - steps * coarsest.bytes <= reach; --steps) {
      if (--tries_ < 0 || covers(distance - steps * coarsest.bytes, finer)) return true;
    }
    return false;
  }

  std::array<Axis, std::size_t{2} * (TensorView::kMaxRank + 1)> axes_;
  std::size_t count_ = 0;
  int tries_ = 1 << 20;
};

void require_pair_apart(const NamedMemory& written, const NamedMemory& other) {
  if (shares_memory(written, other)) {
    fail(written.name, " shares its memory with ", other.name, "; it must have its own");
  }
}

}  // namespace

NamedMemory::NamedMemory(const char* name, const TensorView& view) : name(name), view(&view) {
  if (view.data == nullptr) return;
  std::int64_t last = 0;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 0) return;
    last += (view.shape[axis] - 1) * view.strides[axis];
  }
  begin = std::bit_cast<std::uintptr_t>(view.data);
  end = begin + (last + 1) * element_bytes(view.dtype);
}

NamedMemory::NamedMemory(const char* name, const std::optional<TensorView>& view) : name(name) {
  if (view) *this = NamedMemory(name, *view);
}

bool shares_memory(const NamedMemory& a, const NamedMemory& b) {
  if (a.end <= b.begin || b.end <= a.begin) return false;
  return MeetingSearch(*a.view, *b.view).covers(static_cast<std::int64_t>(b.end - 1 - a.begin));
}

void require_apart(std::initializer_list<NamedMemory> written,
                   std::initializer_list<NamedMemory> read) {
  for (const NamedMemory* one = written.begin(); one != written.end(); ++one) {
    for (const NamedMemory& other : read) require_pair_apart(*one, other);
    for (const NamedMemory& other : std::span(one + 1, written.end()))
      require_pair_apart(*one, other);
  }
}

}  // namespace latentia::detail
