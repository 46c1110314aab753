// Puts the counters of unrolled loops alone on one side of a comparison. Each copy of a guard or a
// mask then compares one register with a constant, and leaves no sum for later tests to keep alive.
//
//   first + thread * 8 + lane < length   ->   lane < length - (first + thread * 8)
#include <limits>

#include "arith/linear.h"
#include "cuda/passes.h"
#include "ir/walk.h"

namespace smalti::cuda {
namespace {

Expr isolated(const Expr& test, const ExprSet& counters, const Analyzer& analyzer) {
  if ((test.op() != Op::Lt && test.op() != Op::Le) || test.arg(0).type() != kInt32 ||
      !uses_any(test, counters))
    return test;
  const auto is_constant_once_unrolled = [&](const Expr& atom) {
    return !contains(atom, [&](const Expr& node) {
      return node->buffer || (node.op() == Op::Variable && !counters.contains(node));
    });
  };
  std::array<Linear, 2> fixed;
  std::array<Linear, 2> rest;
  bool is_mixed = false;
  for (const int side : {0, 1}) {
    const Linear sum = Linear::of(test.arg(side));
    fixed[side] = Linear(sum.constant());
    for (const auto& [atom, coefficient] : sum.terms()) {
      Linear& part = (is_constant_once_unrolled(atom) ? fixed : rest)[side];
      part = part + Linear::term(atom, coefficient);
    }
    is_mixed = is_mixed || (!fixed[side].is_constant() && !rest[side].is_constant());
  }
  const Linear moved = fixed[0] - fixed[1];
  const Linear kept = rest[1] - rest[0];
  // In whatever order the terms are added, no sum may overflow.
  const auto fits = [&](const Linear& sum) {
    Interval reach{std::min<int64_t>(sum.constant(), 0), std::max<int64_t>(sum.constant(), 0)};
    for (const auto& [atom, coefficient] : sum.terms()) {
      const auto [low, high] = analyzer.bounds(atom);
      if (!Interval{low, high}.within(-(int64_t{1} << 31), int64_t{1} << 31) ||
          std::abs(coefficient) > 1 << 20)
        return false;
      reach.low += std::min({low * coefficient, high * coefficient, int64_t{0}});
      reach.high += std::max({low * coefficient, high * coefficient, int64_t{0}});
    }
    return reach.within(-std::numeric_limits<int>::max(), std::numeric_limits<int>::max());
  };
  if (!is_mixed || kept.is_constant() || !fits(moved) || !fits(kept) ||
      !fits(Linear::of(test.arg(0))) || !fits(Linear::of(test.arg(1))))
    return test;
  return with_args(test, {moved.to_expr(), kept.to_expr()});
}

}  // namespace

void isolate_counters(Lowering& state) {
  ExprSet counters;
  visit(state.kernel.body, [&](const Stmt& stmt) {
    const auto* loop = stmt.as<For>();
    if (loop != nullptr && loop->kind == LoopKind::Unrolled && loop->extent.as_int())
      counters.insert(loop->variable);
  });
  Analyzer analyzer(state.function, state.kernel);
  const auto isolate = [&](const Expr& expr) {
    return rewrite(expr, [&](const Expr& node) { return isolated(node, counters, analyzer); });
  };
  state.kernel.body = rewrite_in_context(
      state.kernel.body, analyzer,
      [&](const Stmt& stmt, Block& out) { out.push_back(map_exprs(stmt, isolate)); });
}

}  // namespace smalti::cuda
