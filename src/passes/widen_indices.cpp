#include "arith/analyzer.h"
#include "ir/walk.h"
#include "passes/canonical.h"

namespace smalti {
namespace {

/// Whether the ranges of loops and of the grid show that a step of `index` passes 32 bits. A leaf
/// that may be any int32 shows nothing.
bool overflows(const Expr& index, const Analyzer& analyzer) {
  const Interval narrow = Interval::of(kInt32);
  const auto unbounded = [&](const Expr& node) {
    return node.op() == Op::Load ||
           (node.op() == Op::Variable && !analyzer.bounds(node).within(-(1 << 22), 1 << 22));
  };
  return contains(index, [&](const Expr& node) {
    return node.type() == kInt32 && (node.op() == Op::Add || node.op() == Op::Mul) &&
           !contains(node, unbounded) && !analyzer.bounds(node).within(narrow.low, narrow.high);
  });
}

Expr widen_node(const Expr& node, const Analyzer& analyzer) {
  if (node.op() == Op::Cast && node.type() == kInt64) return widen(node.arg(0));
  if (!node->buffer || node->buffer->scope != Scope::Global) return node;
  std::vector<Expr> indices = node->args;
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    const bool long_axis =
        analyzer.bounds(node->buffer->shape[axis]).high > Interval::of(kInt32).high;
    if (long_axis || overflows(indices[axis], analyzer)) indices[axis] = widen(indices[axis]);
  }
  return with_args(node, std::move(indices));
}

/// Where a variable is cast to int64, computes its value again in 64 bits. Goes backwards, since a
/// variable's uses follow it.
Block widen_variables(const Block& block, const ExprSet& computed, ExprMap<Expr>& twins) {
  const auto use_twins = [&](const Expr& expr) {
    return rewrite(expr, [&](const Expr& node) {
      if (node.op() != Op::Cast || node.type() != kInt64 || !computed.contains(node.arg(0))) {
        return node;
      }
      return twins.try_emplace(node.arg(0), variable(node.arg(0)->name, kInt64)).first->second;
    });
  };
  Block reversed;
  for (auto stmt = block.rbegin(); stmt != block.rend(); ++stmt) {
    const Stmt inside = map_bodies(
        *stmt, [&](const Block& body) { return widen_variables(body, computed, twins); });
    reversed.push_back(map_exprs(inside, use_twins));
    const auto* let = stmt->as<Let>();
    if (let == nullptr || !twins.contains(let->variable)) continue;
    reversed.push_back(stmt->with(Let{twins.at(let->variable), use_twins(widen(let->value))}));
  }
  return {reversed.rbegin(), reversed.rend()};
}

}  // namespace

Function widen_indices(const Function& function) {
  Function result = function;
  for (Kernel& kernel : result.kernels) {
    Analyzer analyzer(function, kernel);
    ExprSet computed;
    kernel.body = rewrite_in_context(kernel.body, analyzer, [&](const Stmt& stmt, Block& out) {
      out.push_back(map_exprs(stmt, [&](const Expr& expr) {
        return rewrite(expr, [&](const Expr& node) { return widen_node(node, analyzer); });
      }));
      const auto* let = stmt.as<Let>();
      if (let != nullptr && let->value.type() == kInt32 && let->value.op() >= Op::Select) {
        computed.insert(let->variable);
      }
    });
    ExprMap<Expr> twins;
    kernel.body = widen_variables(kernel.body, computed, twins);
  }
  return result;
}

}  // namespace smalti
