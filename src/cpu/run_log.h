// Remembers which kernels a thread ran on the CPU, and with what, so that they can be run again.
#pragma once

#include <utility>
#include <vector>

#include "runtime/executable.h"

namespace smalti::cpu {

class RunLog {
 public:
  /// Has the log take the calling thread's runs, for as long as this lives.
  class Scope {
   public:
    explicit Scope(RunLog& log) : outer_(std::exchange(current, &log)) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { current = outer_; }

   private:
    RunLog* outer_;
  };

  static void note(const Executable& executable, const Call& call) {
    if (current != nullptr) current->runs_.emplace_back(&executable, call);
  }

  void repeat() const {
    for (const auto& [executable, call] : runs_) executable->run(call);
  }

 private:
  static inline thread_local RunLog* current = nullptr;

  std::vector<std::pair<const Executable*, Call>> runs_;
};

}  // namespace smalti::cpu
