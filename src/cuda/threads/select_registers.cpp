// Registers cannot be indexed, so an array that is read at a run-time index goes to slow memory.
// Where that index has few values, this pass chooses among the registers instead. Needs flat
// buffers, and the loops' kinds.
//
//   a[(j + thread) % 4]   ->   r < 2 ? (r < 1 ? a[0] : a[1]) : (r < 3 ? a[2] : a[3])
#include <fmt/format.h>

#include <numeric>

#include "cuda/passes.h"
#include "ir/walk.h"

namespace smalti::cuda {
namespace {

constexpr int64_t kMostChoices = 8;

/// An index: `fixed + step × choice`, where only the choice is unknown once loops are unrolled.
struct Index {
  Expr fixed;
  Expr choice;
  int64_t step = 0;
  Interval choices;
};

Index split_index(const Expr& index, const ExprSet& counters, const Analyzer& analyzer) {
  const Linear sum = Linear::of(analyzer.simplify(index));
  Linear moving;
  int64_t step = 0;
  for (const auto& [atom, coefficient] : sum.terms()) {
    if (!contains(atom, [&](const Expr& node) {
          return node->buffer || (node.op() == Op::Variable && !counters.contains(node));
        })) {
      continue;
    }
    moving = moving + Linear::term(atom, coefficient);
    step = std::gcd(step, coefficient);
  }
  if (step == 0) return {};
  const Expr choice = analyzer.simplify(moving.to_expr(index.type()) / step);
  return {(sum - moving).to_expr(index.type()), choice, step, analyzer.bounds(choice)};
}

Expr choose(const Buffer& array, const Index& index, int64_t low, int64_t high) {
  if (low == high) return load(array, {index.fixed + low * index.step});
  const int64_t middle = floor_div(low + high, int64_t{2});
  return select(index.choice <= middle, choose(array, index, low, middle),
                choose(array, index, middle + 1, high));
}

}  // namespace

void select_registers(Lowering& state) {
  ExprSet counters;
  visit(state.kernel.body, [&](const Stmt& stmt) {
    const auto* loop = stmt.as<For>();
    if (loop != nullptr && loop->kind != LoopKind::Rolled && loop->kind != LoopKind::Serial &&
        loop->extent.as_int())
      counters.insert(loop->variable);
  });
  const auto is_dynamic = [&](const Expr& node) {
    return node->buffer && node->buffer->scope == Scope::Local &&
           contains(node.arg(0), [&](const Expr& part) {
             return part->buffer || (part.op() == Op::Variable && !counters.contains(part));
           });
  };
  BufferSet in_memory;
  bool has_choices = false;
  Analyzer analyzer(state.function, state.kernel);
  const auto convert = [&](const Stmt& stmt, Block& out) {
    out.push_back(map_exprs(stmt, [&](const Expr& expr) {
      if (!contains(expr, is_dynamic)) return expr;
      return rewrite(expr, [&](const Expr& node) {
        if (!is_dynamic(node) || in_memory.contains(storage_of(node->buffer))) return node;
        const Index index = split_index(node.arg(0), counters, analyzer);
        if (index.step == 0) return node;
        const auto [low, high] = index.choices;
        if (node.op() == Op::Load && index.choices.is_finite() && high - low < kMostChoices &&
            analyzer.bounds(index.fixed + low * index.step).low >= 0 &&
            analyzer.prove(index.fixed + high * index.step < node->buffer->shape[0])) {
          has_choices = true;
          return choose(node->buffer, index, low, high);
        }
        in_memory.insert(storage_of(node->buffer));
        state.note(stmt.location(),
                   fmt::format("{} is kept in slow local memory, since this index is known only at "
                               "run time",
                               node->buffer->name));
        return node;
      });
    }));
  };
  bool has_any = false;
  visit_exprs(state.kernel.body, [&](const Expr& node) { has_any = has_any || is_dynamic(node); });
  if (!has_any) return;
  // The first walk finds the arrays that must stay in memory all the same.
  rewrite_in_context(state.kernel.body, analyzer, convert);
  if (has_choices) state.kernel.body = rewrite_in_context(state.kernel.body, analyzer, convert);
}

}  // namespace smalti::cuda
