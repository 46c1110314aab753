// Keeps values in the registers from one statement to the next.
//
//   s = exp(s - m)                        s, w = exp(s - m)         w = exp(s - m)
//   total += sum(s)    ->  fused:         total += sum(s)    ->     total += sum(w)   with
//   fast_math w = s
#pragma once

#include <functional>

#include "mesh/compute/lowering.h"

namespace smalti::mesh {

/// `is_live` tells whether a tile may be read after the operations.
void fuse_chains(std::vector<SquareOp>& ops, const SquareLowering& kernel,
                 const std::function<bool(const Buffer&)>& is_live);

/// With fast_math, holds as bfloat16 the float32 matrices that only sums and products read. `ops`
/// are all the kernel's.
void narrow_intermediates(const std::vector<const SquareOp*>& ops, SquareLowering& kernel);

}  // namespace smalti::mesh
