// Reads what ptxas reports about each kernel.
#pragma once

#include <string>
#include <vector>

#include "ir/function.h"

namespace smalti {

/// For each kernel, its registers, and a warning for each thing that slows it: spills, wgmma run
/// one at a time, and a register count that was ignored.
std::vector<Note> notes_from_ptxas(const Function& lowered, const std::string& log);

}  // namespace smalti
