// Prints the calls of a compute kernel, and the vector routines that they run.
#pragma once

#include "mesh/compute/rounds.h"
#include "mesh/emit/kernel_text.h"

namespace smalti::mesh {

class CallPrinter {
 public:
  explicit CallPrinter(KernelText& text) : text_(text) {}

  void print(const UnitCalls& calls);
  /// The definitions of the routines that have been called.
  const std::string& routines() const { return definitions_; }

 private:
  std::string operand(const UnitCall& call, const std::string& name);
  std::string routine_call(const LaneRoutine& routine);

  KernelText& text_;
  std::map<std::string, size_t> routines_;  ///< By their text.
  std::string definitions_;
};

}  // namespace smalti::mesh
