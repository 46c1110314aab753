#include <fmt/format.h>

#include <algorithm>

#include "arith/analyzer.h"
#include "ir/printer.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/canonical.h"

namespace smalti {
namespace {

class Checker {
 public:
  Checker(const Function& function, const Kernel& kernel) : analyzer_(function, kernel) {}

  void block(const Block& body) {
    const Analyzer::Scope scope(analyzer_);
    for (const Stmt& stmt : body) {
      statement(stmt);
      if (stmt.kind() == StmtKind::Let) analyzer_.enter(stmt);
    }
  }

 private:
  void statement(const Stmt& stmt) {
    location_ = stmt.location();
    for_each_mention(stmt, [&](const Mention& mention) {
      for (size_t axis = 0; mention.extents != nullptr && axis < mention.extents->size(); ++axis)
        check_inside(mention.element->buffer, axis, mention.element.arg(axis),
                     (*mention.extents)[axis]);
    });
    for_each_expr(stmt, [&](const Expr& expr) { expression(expr); });
    const ExprSet outer = swept_;
    sweep(stmt);
    const auto* branch = stmt.as<If>();
    const auto known =
        branch != nullptr ? analyzer_.simplify(branch->condition).as_int() : std::nullopt;
    int64_t side = 1;
    map_bodies_in_context(stmt, analyzer_, [&](const Block& body) {
      if (!known || *known == side--) block(body);
      return Block{};
    });
    swept_ = outer;
  }

  /// Keeps `swept_` true inside the bodies of `stmt`.
  void sweep(const Stmt& stmt) {
    const auto count = [&](const Expr& variable, const Expr& extent, const Block& body) {
      if (leaves_early(body)) return swept_.clear();
      if (extent.as_int().value_or(0) > 0) swept_.insert(variable);
    };
    if (const auto* loop = stmt.as<For>()) {
      if (uses_any(loop->extent, swept_) || !loop->extent.as_int()) swept_.clear();
      count(loop->variable, loop->extent, loop->body);
    } else if (const auto* parallel = stmt.as<Parallel>()) {
      const auto is_dynamic = [](const Expr& extent) { return !extent.as_int(); };
      if (std::any_of(parallel->extents.begin(), parallel->extents.end(), is_dynamic))
        swept_.clear();
      for (size_t axis = 0; axis < parallel->extents.size(); ++axis) {
        count(parallel->variables[axis], parallel->extents[axis], parallel->body);
      }
    } else if (stmt.kind() == StmtKind::If || stmt.kind() == StmtKind::While) {
      swept_.clear();
    }
  }

  /// Checks what is evaluated whenever the expression is.
  void expression(const Expr& expr) const {
    if (!expr->reads_memory && expr.op() != Op::Address) return;
    const bool may_skip = is_lazy(expr.op());
    for (size_t i = 0; i < (may_skip ? 1 : expr->args.size()); ++i) {
      expression(expr.arg(i));
      if (expr->buffer) check_inside(expr->buffer, i, expr.arg(i), 1);
    }
  }

  void check_inside(const Buffer& buffer, size_t axis, const Expr& index, int64_t extent) const {
    if (buffer->scope == Scope::Global) return;
    const Shape shape = static_shape(buffer);
    const int64_t last_origin = shape[axis] - extent;
    const Interval range = analyzer_.bounds(index);
    if (range.within(0, last_origin) || range.low > range.high) return;
    const Linear sum = Linear::of(index);
    const bool reaches_bounds = std::all_of(sum.terms().begin(), sum.terms().end(),
                                            [&](const Term& t) { return swept_.contains(t.atom); });
    const bool never_inside = range.high < 0 || range.low > last_origin;
    if (!reaches_bounds && !never_inside) return;
    const int64_t outside = range.low < 0 ? (reaches_bounds ? range.low : range.high)
                                          : (reaches_bounds ? range.high : range.low) + extent - 1;
    throw CompileError(
        location_,
        fmt::format("index {} of axis {} lies outside {} ({})", outside, axis, buffer->name,
                    shape_text(shape)),
        "Only a tensor may be read or written past its end. Guard the access with an "
        "`if`, or grow the tile.");
  }

  Analyzer analyzer_;
  SourceLocation location_;
  /// Loop counters that take every combination of their values at the current statement, so that a
  /// sum of them reaches its bounds.
  ExprSet swept_;
};

void check_constants(const Function& function) {
  BufferSet constants;
  for (const Kernel& kernel : function.kernels)
    constants.insert(kernel.constants.begin(), kernel.constants.end());
  if (constants.empty()) return;
  for (const Kernel& writer : function.kernels) {
    for (const Buffer& tensor : written_tensors(function, writer)) {
      if (!constants.contains(tensor)) continue;
      throw CompileError(writer.location,
                         tensor->name + " is annotated as constant, and this kernel may write it",
                         "Leave it out of T.annotate_constant.");
    }
  }
}

}  // namespace

Function check_program(const Function& function) {
  check_constants(function);
  for (const Kernel& kernel : function.kernels) Checker(function, kernel).block(kernel.body);
  return function;
}

}  // namespace smalti
