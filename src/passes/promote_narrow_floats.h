#pragma once

#include "ir/function.h"

namespace smalti {

/// Leaves floats narrower than float32 only in loads, stores, selects, reinterpretations and casts
/// to and from float32. The results do not change.
///
///   a + b   ->   float16(float32(a) + float32(b))
Expr promote_narrow_floats(const Expr& expr);
Function promote_narrow_floats(const Function& function);

}  // namespace smalti
