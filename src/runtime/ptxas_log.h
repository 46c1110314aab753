// Reads what ptxas reports about each kernel.
#pragma once

#include <string>
#include <vector>

#include "ir/function.h"

namespace smalti {

/// Of one thread.
struct Usage {
  int registers = 0;
  int spilled_bytes = 0;
};

/// Zeros for a kernel that the log does not name.
Usage usage_from_ptxas(const std::string& kernel, const std::string& log);

/// For each kernel, its registers, and a warning for each thing that slows it: spills, wgmma run
/// one at a time, and a register count that was ignored.
std::vector<Note> notes_from_ptxas(const Function& lowered, const std::string& log);

}  // namespace smalti
