#pragma once

#include "arith/analyzer.h"

namespace smalti {

/// The condition under which a Load or Address is inside its buffer, less what is already known.
Expr in_bounds(const Expr& element, const Analyzer& analyzer);

/// Gives scalar accesses to tensors the language's meaning at the edges. Tile operations are left
/// alone.
///
///   B[i] = A[i + 1]   ->   if i < n: B[i] = select(i + 1 < n, A[i + 1], 0)
Block guard_accesses(const Block& block, Kernel& kernel, Analyzer& analyzer);

/// The offset in elements of a Load or Address that is inside its buffer, by the buffer's strides.
/// It is an int32 only where every such offset fits one, and no index of a tensor is an int64.
Expr element_offset(const Expr& element);

}  // namespace smalti
