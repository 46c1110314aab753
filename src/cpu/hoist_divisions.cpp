#include "cpu/hoist_divisions.h"

#include "ir/walk.h"
#include "passes/access.h"

namespace smalti::cpu {
namespace {

bool is_slow_division(const Expr& node) {
  return node.op() >= Op::Div && node.op() <= Op::TruncMod && node.type().is_index() &&
         !node.arg(1).as_int() && !node->reads_memory;
}

/// Outer loops come first, so that a division is computed once for all the loops inside.
Block hoist(const Block& block) {
  Block out;
  for (const Stmt& stmt : block) {
    if (stmt.kind() != StmtKind::For && stmt.kind() != StmtKind::While) {
      out.push_back(map_bodies(stmt, hoist));
      continue;
    }
    const ExprSet inner = variables_defined_in({stmt});
    ExprMap<Expr> results;
    const auto name = [&](const Expr& node) {
      if (!is_slow_division(node) || uses_any(node, inner)) return node;
      Expr& result = results[node];
      if (!result.defined()) {
        result = variable("division", node.type());
        out.push_back(stmt.with(Let{result, node}));
      }
      return result;
    };
    const Stmt rest = rewrite_exprs({stmt}, name).front();
    out.push_back(map_bodies(rest, hoist));
  }
  return out;
}

}  // namespace

Function hoist_divisions(const Function& function) {
  Function result = function;
  for (Kernel& kernel : result.kernels) kernel.body = hoist(kernel.body);
  return result;
}

}  // namespace smalti::cpu
