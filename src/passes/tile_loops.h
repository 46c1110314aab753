// Tile operations stated as loops over their elements.
#pragma once

#include "ir/function.h"

namespace smalti {

/// A Copy or Fill as a Parallel loop over its long axes.
Stmt as_parallel_loop(const Stmt& stmt);
/// A Parallel loop as a nest of loops that one thread runs.
Stmt as_serial_loops(const Stmt& parallel, LoopKind kind = LoopKind::Serial);
/// A Parallel loop over `extents`; `body` gets its variables.
Stmt parallel_loop(const SourceLocation& location, const Shape& extents,
                   const std::function<Block(const std::vector<Expr>&)>& body);

}  // namespace smalti
