// Notices a thread that is about to run another thread's plan in place of its own.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "base/message.hpp"

namespace latentia::detail {

// The threads that have planned on one object. A thread that never has may use anyone's plan. The
// object's lock guards it. Planning must not allocate, so only the latest kMostThreads are kept.
class Planners {
 public:
  void add_this_thread() {
    auto* const own = std::min(find_this_thread(), &threads_.back());
    std::rotate(threads_.data(), own, own + 1);
    threads_.front() = this_thread();
    count_ = std::max(count_, own + 1 - threads_.data());
  }

  // `owner` is the class of the object.
  void require_own_plan(const char* owner) const {
    const Thread* const end = threads_.data() + count_;
    if (threads_.front() != this_thread() &&
        std::find(threads_.data(), end, this_thread()) != end) {
      fail("another thread has replaced this thread's plan; give each thread its own ", owner,
           ", or hold a lock from plan to the step's end");
    }
  }

 private:
  // Unlike a thread's id, this is never given to a later thread.
  using Thread = std::uint64_t;
  static constexpr int kMostThreads = 1024;

  static Thread this_thread() {
    static std::atomic<Thread> threads_seen = 0;
    thread_local const Thread number = ++threads_seen;
    return number;
  }
  Thread* find_this_thread() {
    return std::find(threads_.data(), threads_.data() + count_, this_thread());
  }

  std::array<Thread, kMostThreads> threads_{};  // The first one made the current plan.
  std::ptrdiff_t count_ = 0;
};

}  // namespace latentia::detail
