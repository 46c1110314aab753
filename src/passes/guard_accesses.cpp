#include "passes/guard_accesses.h"

#include <algorithm>

#include "ir/walk.h"

namespace smalti {
namespace {

Expr guard_loads(const Expr& expr, const Kernel& kernel, Analyzer& analyzer) {
  if (!expr->reads_memory) return expr;
  std::vector<Expr> args;
  args.reserve(expr->args.size());
  for (const Expr& arg : expr->args) {
    // An operand that is evaluated only under a condition may rely on it.
    const Analyzer::Scope scope(analyzer);
    const bool may_skip = is_lazy(expr.op());
    if (may_skip && !args.empty()) {
      analyzer.assume(args.size() == 1 && expr.op() != Op::Or ? expr.arg(0) : !expr.arg(0));
    }
    args.push_back(guard_loads(arg, kernel, analyzer));
  }
  Expr node = with_args(expr, std::move(args));
  if (expr.op() != Op::Load || expr->buffer->scope != Scope::Global) return node;
  return select(in_bounds(node, analyzer), node, kernel.safe_value(node->buffer));
}

}  // namespace

Expr in_bounds(const Expr& element, const Analyzer& analyzer) {
  Expr inside = bool_constant(true);
  for (int axis = 0; axis < element->buffer->rank(); ++axis) {
    const Expr& index = element.arg(axis);
    const Expr& size = element->buffer->shape[axis];
    inside = inside && analyzer.simplify(index >= 0) &&
             analyzer.simplify(index < (index.type() == kInt64 ? widen(size) : size));
  }
  return inside;
}

Block guard_accesses(const Block& block, Kernel& kernel, Analyzer& analyzer) {
  return rewrite_in_context(block, analyzer, [&](const Stmt& original, Block& out) {
    const Stmt stmt =
        map_exprs(original, [&](const Expr& expr) { return guard_loads(expr, kernel, analyzer); });
    const auto* store = stmt.as<Store>();
    const auto* atomic = stmt.as<Atomic>();
    Expr target;
    if (store != nullptr) target = store->target;
    if (atomic != nullptr) target = atomic->target;
    const bool is_global = target.defined() && target->buffer->scope == Scope::Global;
    const Expr inside = is_global ? in_bounds(target, analyzer) : bool_constant(true);
    if (inside.is_int(1)) {
      out.push_back(stmt);
    } else if (atomic == nullptr || !atomic->variable.defined()) {
      out.push_back(stmt.with(If{inside, {stmt}}));
    } else {
      Atomic guarded = *atomic;
      guarded.variable = variable("previous", target->buffer->type);
      const Expr cell =
          address(kernel.allocate("previous", target->buffer->type, Scope::Local, {1}), {0});
      out.push_back(stmt.with(Store{cell, kernel.safe_value(target->buffer)}));
      out.push_back(
          stmt.with(If{inside, {stmt.with(guarded), stmt.with(Store{cell, guarded.variable})}}));
      out.push_back(stmt.with(Let{atomic->variable, load(cell)}));
    }
  });
}

Expr element_offset(const Expr& element) {
  const Buffer& buffer = element->buffer;
  const std::vector<Expr> strides = strides_of(buffer);
  Expr reach = 0;
  for (int axis = 0; axis < buffer->rank(); ++axis) {
    reach = reach + apply(Op::Abs, {strides[axis]}) * (buffer->shape[axis] - 1);
  }
  // A cast around an index would hide how it steps.
  const auto is_wide = [](const Expr& index) { return index.type() == kInt64; };
  const bool is_narrow =
      reach.as_int().value_or(Interval::kInfinity) < (1 << 30) &&
      (buffer->scope != Scope::Global || std::ranges::none_of(element->args, is_wide));
  const DataType type = is_narrow ? kInt32 : kInt64;
  Expr offset = int_constant(type, 0);
  for (int axis = 0; axis < buffer->rank(); ++axis) {
    offset = offset + cast(type, element.arg(axis)) * cast(type, strides[axis]);
  }
  return offset;
}

}  // namespace smalti
