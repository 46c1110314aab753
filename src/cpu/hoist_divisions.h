#pragma once

#include "ir/function.h"

namespace smalti::cpu {

/// Moves each division of indices by a variable out of the loops that do not change it. The native
/// compiler will not, since it fears a trap. Comes last: `simplify` would move them back.
///
///   for i: A[b // n + i] = 0   ->   q = b // n; for i: A[q + i] = 0
Function hoist_divisions(const Function& function);

}  // namespace smalti::cpu
