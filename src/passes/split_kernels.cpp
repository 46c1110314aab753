#include "passes/split_kernels.h"

#include <algorithm>

#include "ir/builder.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/liveness.h"

namespace smalti {
namespace {

bool is_grid_barrier(const Stmt& stmt) {
  const auto* call = stmt.as<Extern>();
  return call != nullptr && call->function == kGridBarrier;
}

/// Runs again those statements of `before` that `after` needs, if they only compute a value or set
/// a variable, from what cannot have changed.
Block with_prologue(const Block& before, Block after, const BufferSet& written_tensors,
                    const SourceLocation& barrier) {
  for (auto stmt = before.rbegin(); stmt != before.rend(); ++stmt) {
    const Effects effects = effects_of(*stmt);
    std::string needed;
    if (const Expr variable = defined_variable(*stmt); variable.defined()) {
      visit_exprs(after, [&](const Expr& node) {
        if (node.get() == variable.get()) needed = variable->name;
      });
    }
    for (const Buffer& tile : effects.writes) {
      if (tile->scope != Scope::Global && reads_old_contents(after, tile)) needed = tile->name;
    }
    if (needed.empty()) continue;
    const auto may_change = [&](const Buffer& read) {
      return read->scope != Scope::Global || written_tensors.contains(read);
    };
    const bool is_simple = stmt->kind() == StmtKind::Let || stmt->kind() == StmtKind::Store ||
                           stmt->kind() == StmtKind::Fill;
    if (!is_simple || std::any_of(effects.reads.begin(), effects.reads.end(), may_change)) {
      throw CompileError(barrier,
                         needed + " is set at " + to_string(stmt->location()) +
                             " and read after T.sync_grid, across which only tensors keep values",
                         "Pass it through a T.alloc_global, or compute it again.");
    }
    after.insert(after.begin(), *stmt);
  }
  return after;
}

}  // namespace

Function split_kernels(const Function& function) {
  Function result = function;
  result.kernels.clear();
  for (const Kernel& kernel : function.kernels) {
    const Block& body = kernel.body;
    auto end = std::find_if(body.begin(), body.end(), is_grid_barrier);
    result.kernels.push_back(kernel);
    result.kernels.back().body = Block(body.begin(), end);
    for (int part = 2; end != body.end(); ++part) {
      const auto barrier = end;
      end = std::find_if(barrier + 1, body.end(), is_grid_barrier);
      Kernel& next = result.kernels.emplace_back(kernel);
      next.name += "_part" + std::to_string(part);
      next.body = with_prologue(Block(body.begin(), barrier), Block(barrier + 1, end),
                                written_tensors(function, kernel), barrier->location());
    }
  }
  return result;
}

}  // namespace smalti
