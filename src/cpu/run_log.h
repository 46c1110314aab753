// Remembers which kernels a thread ran on the CPU, and with what, so that they can be run again.
#pragma once

#include <utility>
#include <vector>

#include "runtime/executable.h"
#include "runtime/thread_current.h"

namespace smalti::cpu {

class RunLog {
 public:
  /// Has the log take the calling thread's runs, for as long as this lives.
  using Scope = ThreadCurrent<RunLog>;

  static void note(const Executable& executable, const Call& call) {
    if (RunLog* log = Scope::get()) log->runs_.emplace_back(&executable, call);
  }

  void repeat() const {
    for (const auto& [executable, call] : runs_) executable->run(call);
  }

 private:
  std::vector<std::pair<const Executable*, Call>> runs_;
};

}  // namespace smalti::cpu
