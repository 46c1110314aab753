#pragma once

#include "ir/function.h"

namespace smalti::cpu {

/// Stores each operand of a Gemm in the type that its instruction takes, so that a value is widened
/// once and not at every use. Needs `plan_gemms` and `expand_tile_operations`, after which such a
/// tile is written only by stores and read only by products. Values still round to the old type.
///
///   a: float16; a[i] = float16(x)   ->   a: float32; a[i] = float32(float16(x))
///
/// Bytes of b whose instruction takes the other signedness are stored with their top bit flipped.
Function widen_operands(const Function& function);

}  // namespace smalti::cpu
