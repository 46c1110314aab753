#include "emulate/addressing.h"

#include <algorithm>
#include <unordered_set>

#include "ir/walk.h"
#include "passes/access.h"
#include "passes/guard_accesses.h"

namespace smalti::emulate {
namespace {

bool may_reach_outside(const Stmt& stmt, const Analyzer& analyzer) {
  bool found = false;
  const auto check = [&](const Expr& node) {
    found = found || (node->buffer && node->buffer->scope == Scope::Global &&
                      !in_bounds(node, analyzer).is_int(1));
  };
  for_each_expr(stmt, [&](const Expr& expr) { visit(expr, check); });
  const auto check_far_corner = [&](const Region& region) {
    std::vector<Expr> last;
    for (const int64_t extent : region.extents) last.push_back(int_constant(kInt64, extent - 1));
    check(region.at(last));
  };
  const auto check_ends = [&](const auto* op) {
    if (op == nullptr) return;
    check_far_corner(op->source);
    check_far_corner(op->destination);
  };
  check_ends(stmt.as<Copy>());
  check_ends(stmt.as<Reduce>());
  check_ends(stmt.as<Scan>());
  if (const auto* fill = stmt.as<Fill>()) check_far_corner(fill->destination);
  if (const auto* gemm = stmt.as<Gemm>()) {
    for (const Region* region : {&gemm->a, &gemm->b, &gemm->c}) check_far_corner(*region);
  }
  return found;
}

bool has_body(const Stmt& stmt) {
  bool found = false;
  for_each_body(stmt, [&](const Block& /*body*/) { found = true; });
  return found;
}

/// The buffers and variables that some index or condition depends on.
class Dependencies {
 public:
  explicit Dependencies(const Function& function) {
    for (size_t known = ~size_t{0}; known != size();) {
      known = size();
      for (const Kernel& kernel : function.kernels) {
        visit(kernel.body, [&](const Stmt& stmt) { follow(stmt); });
      }
      if (std::ranges::any_of(function.may_alias, [&](const Buffer& each) { return has(each); }))
        buffers_.insert(function.may_alias.begin(), function.may_alias.end());
    }
  }

  bool is_written_by(const Stmt& stmt) const {
    return std::ranges::any_of(effects_of(stmt).writes,
                               [&](const Buffer& each) { return has(each); });
  }
  bool has_shared_tile() const {
    return std::ranges::any_of(buffers_,
                               [](const Buffer& each) { return each->scope == Scope::Shared; });
  }

 private:
  size_t size() const { return buffers_.size() + variables_.size(); }
  bool has(const Buffer& storage) const { return buffers_.contains(storage); }

  void add(const Expr& expr) {
    visit(expr, [&](const Expr& node) {
      if (node->buffer) buffers_.insert(storage_of(node->buffer));
      if (node.op() == Op::Variable) variables_.insert(node);
    });
  }

  /// What chooses the elements that an expression loads.
  void add_choices(const Expr& node) {
    if (node->buffer) {
      for (const Expr& index : node->args) add(index);
    } else if (is_lazy(node.op())) {
      const auto loads_tensor = [](const Expr& arg) {
        return contains(arg, [](const Expr& part) {
          return part->buffer && part->buffer->scope == Scope::Global;
        });
      };
      if (std::any_of(node->args.begin() + 1, node->args.end(), loads_tensor)) add(node.arg(0));
    }
  }

  void follow(const Stmt& stmt) {
    const Expr defined = defined_variable(stmt);
    const bool matters = has_body(stmt) || is_written_by(stmt) ||
                         (defined.defined() && variables_.contains(defined));
    for_each_expr(stmt, [&](const Expr& expr) {
      if (matters) return add(expr);
      visit(expr, [&](const Expr& node) { add_choices(node); });
    });
  }

  BufferSet buffers_;
  ExprSet variables_;
};

}  // namespace

std::optional<Function> addressing_of(const Function& function) {
  const Dependencies needed(function);
  Function result = function;
  bool reaches_outside = false;
  bool needs_instructions = false;
  for (Kernel& kernel : result.kernels) {
    Analyzer analyzer(function, kernel);
    kernel.body = rewrite_in_context(kernel.body, analyzer, [&](const Stmt& stmt, Block& out) {
      if (stmt.kind() == StmtKind::Issue) {
        // The interpreter does not wait at mbarriers, so it would read shared tiles at other times.
        needs_instructions |= needed.is_written_by(stmt) || needed.has_shared_tile();
        return;
      }
      const bool is_counted = may_reach_outside(stmt, analyzer);
      reaches_outside |= is_counted;
      bool is_needed = defined_variable(stmt).defined() || needed.is_written_by(stmt) ||
                       stmt.kind() == StmtKind::Break || stmt.kind() == StmtKind::Continue;
      for_each_body(stmt, [&](const Block& body) { is_needed |= !body.empty(); });
      if (is_counted || is_needed) out.push_back(stmt);
    });
  }
  if (!reaches_outside) result.kernels.clear();
  if (reaches_outside && needs_instructions) return std::nullopt;
  return result;
}

}  // namespace smalti::emulate
