// A tile's store to a column that was read from memory has no known alignment, though programs
// mostly choose whole tiles. This pass tests for that at run time.
//
//   copy(s, C[row, column])   ->   if column % 8 == 0: copy(...) else: copy(...)
#include <algorithm>

#include "arith/linear.h"
#include "cuda/passes.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/tile_loops.h"
#include "passes/variance.h"

namespace smalti::cuda {
namespace {

/// The place that a loop stores to, if all it does is move a shared tile to a tensor.
Expr stored_element(const Stmt& stmt) {
  const Effects effects = effects_of(stmt);
  const auto is_shared = [](const Buffer& buffer) { return buffer->scope == Scope::Shared; };
  if (effects.reads.empty() || !std::ranges::all_of(effects.reads, is_shared)) return {};
  std::vector<Expr> targets;
  visit({stmt}, [&](const Stmt& inner) {
    if (const auto* store = inner.as<Store>()) targets.push_back(store->target);
  });
  const bool is_to_tensor = targets.size() == 1 && targets[0]->buffer->scope == Scope::Global;
  return is_to_tensor && !targets[0]->args.empty() ? targets[0] : Expr();
}

/// What makes the loop's stores wide, if one variable decides that.
Expr alignment_test(const Stmt& stmt, const Variance& variance, const Analyzer& analyzer) {
  const Parallel& loop = *stmt.as<Parallel>();
  const Expr element = stored_element(stmt);
  if (!element.defined() || element->buffer->type.is_packed()) return {};
  const int lanes = kVectorBytes / element->buffer->type.bytes();
  const std::vector<Expr> strides = strides_of(element->buffer);
  const auto is_whole = [&](const Expr& count) { return analyzer.divisor(count) % lanes == 0; };
  if (!strides.back().is_int(1) || !std::all_of(strides.begin(), strides.end() - 1, is_whole) ||
      !is_whole(loop.extents.back()) || slope(element->args.back(), loop.variables.back()) != 1)
    return {};
  const Linear column = Linear::of(element->args.back());
  std::vector<Expr> unknown;
  for (const auto& [atom, coefficient] : column.terms()) {
    if (!same(atom, loop.variables.back()) && !is_whole(atom * coefficient))
      unknown.push_back(atom);
  }
  if (column.constant() % lanes != 0 || unknown.size() != 1 || unknown[0].op() != Op::Variable ||
      variance.varies(unknown[0]) || variables_defined_in({stmt}).contains(unknown[0]))
    return {};
  return eq(unknown[0] % lanes, 0);
}

}  // namespace

void branch_on_alignment(Lowering& state) {
  ExprSet loaded;
  visit(state.kernel.body, [&](const Stmt& stmt) {
    const auto* let = stmt.as<Let>();
    if (let != nullptr && let->value->reads_memory) loaded.insert(let->variable);
  });
  if (loaded.empty()) return;
  const Variance variance(state.kernel);
  state.rewrite([&](const Stmt& stmt, const Site& site, Block& out) {
    const auto* copy = stmt.as<Copy>();
    const bool is_store = copy != nullptr && !copy->combine && !copy->barrier.defined() &&
                          copy->destination.scope() == Scope::Global;
    const Stmt loop = is_store ? as_parallel_loop(stmt) : stmt;
    const bool is_loop = loop.kind() == StmtKind::Parallel && !loop.as<Parallel>()->extents.empty();
    const Expr test = is_loop ? alignment_test(loop, variance, site.analyzer) : Expr();
    if (!test.defined() || !uses_any(test, loaded)) return out.push_back(stmt);
    // Layouts are chosen with no regard to branches, so the index itself must show it.
    const Expr &column = test.arg(0).arg(0), &lanes = test.arg(0).arg(1);
    const Block wide = substitute({stmt}, {{column, column / lanes * lanes}});
    out.push_back(stmt.with(If{test, wide, duplicate({stmt})}));
  });
}

}  // namespace smalti::cuda
