// An object that code far down a thread's calls can reach without a parameter.
#pragma once

#include <utility>

namespace smalti {

/// Makes an object the calling thread's current one of its type, for as long as this lives.
template <typename T>
class ThreadCurrent {
 public:
  explicit ThreadCurrent(T& object) : outer_(std::exchange(current, &object)) {}
  ThreadCurrent(const ThreadCurrent&) = delete;
  ThreadCurrent& operator=(const ThreadCurrent&) = delete;
  ~ThreadCurrent() { current = outer_; }

  /// Null if there is none.
  static T* get() { return current; }

 private:
  static inline thread_local T* current = nullptr;

  T* outer_;
};

}  // namespace smalti
