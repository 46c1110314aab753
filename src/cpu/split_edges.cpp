#include "cpu/split_edges.h"

#include "ir/walk.h"
#include "passes/access.h"
#include "passes/guard_accesses.h"

namespace smalti::cpu {
namespace {

/// Finds what must hold before a loop for the tests inside it to pass at every point.
class Interior {
 public:
  Interior(const Stmt& loop, const Analyzer& analyzer)
      : analyzer_(analyzer), inner_(variables_defined_in({loop})) {
    visit({loop}, [&](const Stmt& stmt) { note_extents(stmt); });
    visit({loop}, [&](const Stmt& stmt) {
      if (const auto* branch = stmt.as<If>()) expect(branch->condition, true);
      for_each_expr(stmt, [&](const Expr& expr) {
        visit(expr, [&](const Expr& node) {
          // A mask picks a constant for the points that it hides.
          if (node.op() != Op::Select || node.arg(1)->reads_memory == node.arg(2)->reads_memory)
            return;
          expect(node.arg(0), node.arg(1)->reads_memory);
        });
      });
    });
  }

  Expr condition() const {
    Expr all = bool_constant(true);
    for (const Expr& each : conditions_) all = all && each;
    return all;
  }

  bool decides_anything() const { return !outcomes_.empty(); }

  Block without_tests(const Stmt& loop) const {
    return rewrite_exprs({loop}, [&](const Expr& node) {
      const auto found = gives_bool(node.op()) ? outcomes_.find(node) : outcomes_.end();
      return found == outcomes_.end() ? node : bool_constant(found->second);
    });
  }

 private:
  bool moves(const Expr& expr) const { return expr->reads_memory || uses_any(expr, inner_); }

  void note_extents(const Stmt& stmt) {
    if (const auto* loop = stmt.as<For>()) extents_[loop->variable] = loop->extent;
    const auto* loop = stmt.as<Parallel>();
    for (size_t axis = 0; loop != nullptr && axis < loop->variables.size(); ++axis) {
      extents_[loop->variables[axis]] = loop->extents[axis];
    }
  }

  void expect(const Expr& test, bool outcome) {
    const Op op = test.op();
    if (op == (outcome ? Op::And : Op::Or)) {
      for (const Expr& part : test->args) expect(part, outcome);
    }
    if ((op != Op::Lt && op != Op::Le) || !test.arg(0).type().is_index() || test->reads_memory)
      return;
    Linear slack = Linear::of(test.arg(1)) - Linear::of(test.arg(0)) - Linear(op == Op::Lt ? 1 : 0);
    if (!outcome) slack = slack * -1 - Linear(1);
    Linear least(slack.constant());
    for (const auto& [atom, coefficient] : slack.terms()) {
      const auto extent = extents_.find(atom);
      if (!moves(atom)) {
        least = least + Linear::term(atom, coefficient);
      } else if (extent != extents_.end() && !moves(extent->second)) {
        if (coefficient < 0) least = least + (Linear::of(extent->second) - Linear(1)) * coefficient;
      } else {
        return;
      }
    }
    const Expr needed = analyzer_.simplify(least.to_expr(kInt64) >= 0);
    if (needed.is_int(0) || !outcomes_.emplace(test, outcome).second) return;
    conditions_.insert(needed);
  }

  const Analyzer& analyzer_;
  ExprSet inner_;
  ExprMap<Expr> extents_;
  ExprMap<bool> outcomes_;
  ExprSet conditions_;
};

}  // namespace

Function split_edges(const Function& function) {
  Function result = function;
  for (Kernel& kernel : result.kernels) {
    Analyzer analyzer(function, kernel);
    const Block guarded = guard_accesses(kernel.body, kernel, analyzer);
    kernel.body = rewrite_in_context(guarded, analyzer, [&](const Stmt& stmt, Block& out) {
      if (stmt.kind() != StmtKind::Parallel) return out.push_back(stmt);
      const Interior interior(stmt, analyzer);
      if (!interior.decides_anything()) return out.push_back(stmt);
      out.push_back(
          stmt.with(If{interior.condition(), interior.without_tests(stmt), duplicate({stmt})}));
    });
  }
  return result;
}

}  // namespace smalti::cpu
