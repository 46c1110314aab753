// Finds the loops that may run for so long that a user must be able to stop them.
#pragma once

#include <unordered_map>

#include "ir/function.h"

namespace smalti::cpu {

/// Work is counted roughly, in operations. A kernel asks whether to stop after this much.
/// Asking reads a clock, which is a system call on some hosts.
inline constexpr int64_t kWorkBetweenPolls = int64_t{1} << 26;

struct LongLoop {
  int64_t trip = 0;  ///< The work of one.
  /// Its trips are so light that counting each would slow it, so it counts strips of them.
  bool is_light = false;
  /// It is light, and ends with the memory that it steps through. So it only counts its work, and
  /// leaves asking to the loops around it: a call would cost it its registers.
  bool is_one_pass = false;
};

/// What a long loop counts itself is left out of the work around it.
struct LongLoops {
  std::unordered_map<const void*, LongLoop> loops;  ///< By Stmt::identity().
  int64_t block = 0;
};

LongLoops find_long_loops(const Function& function, const Kernel& kernel);

}  // namespace smalti::cpu
