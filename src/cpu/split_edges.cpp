#include "cpu/split_edges.h"

#include "ir/walk.h"
#include "passes/access.h"
#include "passes/guard_accesses.h"

namespace smalti::cpu {
namespace {

/// The conditions that may hold, and that would spare the loop some of its guards.
Expr interior(const Stmt& loop, Analyzer& analyzer) {
  ExprSet conditions;
  for (const Access& access : accesses_of(loop, analyzer)) {
    if (access.buffer->scope != Scope::Global) continue;
    for (size_t axis = 0; axis < access.base.size(); ++axis) {
      const Expr end = widen(access.base[axis]) + widen(access.extents[axis]);
      for (const Expr& bound : {access.base[axis] >= 0, end <= widen(access.buffer->shape[axis])}) {
        const Expr condition = analyzer.simplify(bound);
        if (!condition.as_int() && !condition->reads_memory) conditions.insert(condition);
      }
    }
  }
  Expr all = bool_constant(true);
  for (const Expr& condition : conditions) all = all && condition;
  return all;
}

}  // namespace

Function split_edges(const Function& function) {
  Function result = function;
  for (Kernel& kernel : result.kernels) {
    Analyzer analyzer(function, kernel);
    const Block split =
        rewrite_in_context(kernel.body, analyzer, [&](const Stmt& stmt, Block& out) {
          const Expr inside =
              stmt.as<Parallel>() != nullptr ? interior(stmt, analyzer) : bool_constant(true);
          out.push_back(inside.is_int(1) ? stmt : stmt.with(If{inside, {stmt}, duplicate({stmt})}));
        });
    kernel.body = guard_accesses(split, kernel, analyzer);
  }
  return result;
}

}  // namespace smalti::cpu
