// Notices a thread that is about to run another thread's plan in place of its own.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "base/message.hpp"

namespace latentia::detail {

// The threads that have planned on one object. A thread that never has may use anyone's plan. The
// object's lock guards it.
class Planners {
 public:
  void add_this_thread() {
    if (!threads_.empty() && is_this_thread(threads_.back())) return;
    std::erase_if(threads_, [](const Thread& one) { return one.expired() || is_this_thread(one); });
    threads_.emplace_back(this_thread());
  }

  // `owner` is the class of the object.
  void require_own_plan(const char* owner) const {
    if (threads_.size() < 2 || is_this_thread(threads_.back())) return;
    if (std::ranges::any_of(threads_, is_this_thread)) {
      fail("another thread has replaced this thread's plan; give each thread its own ", owner,
           ", or hold a lock from plan to the step's end");
    }
  }

 private:
  // Unlike a thread's id, this is never given to a later thread.
  using Thread = std::weak_ptr<const bool>;

  static const std::shared_ptr<const bool>& this_thread() {
    thread_local const auto token = std::make_shared<const bool>();
    return token;
  }
  static bool is_this_thread(const Thread& thread) { return thread.lock() == this_thread(); }

  std::vector<Thread> threads_;  // The last one made the current plan.
};

}  // namespace latentia::detail
