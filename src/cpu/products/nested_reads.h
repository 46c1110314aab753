// What a nest of serial loops reads from tensors, as boxes to prefetch.
#pragma once

#include <functional>

#include "arith/analyzer.h"
#include "ir/stmt.h"

namespace smalti::cpu {

/// Runs of memory, which need not lie inside their tensor. Its numbers count elements.
struct ReadBox {
  Expr first;  ///< An Address.
  Expr columns;
  Expr pitch = 0;
  Expr rows = 1;
};

/// Statements that read nothing, and hold what `request` makes of each box. From the innermost loop
/// outwards, one that continues a run lengthens it, and the next that moves it evenly gives the
/// rows. Any other is taken at its last trip, where a sliding window meets its new data.
///
///   for y in 3: for i in m: copy(X[top + y, 4i : 4i + n])   ->   y = 2; request(X[top + y, 0], n,
///   4, m)
///
/// They define the nest's own variables again, and so must be duplicated.
Block nested_reads(const Stmt& nest, Analyzer& analyzer,
                   const std::function<Block(const ReadBox&)>& request);

}  // namespace smalti::cpu
