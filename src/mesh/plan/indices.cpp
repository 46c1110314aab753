// See inline_indices in staging.h.
//
//   page = Pages[b, n]; copy(K[page, 0, 0], k)   ->   copy(K[lookup(Pages, 8 * b + n), 0, 0], k)
#include <algorithm>

#include "arith/wrapping.h"
#include "ir/walk.h"
#include "mesh/plan/tensors.h"
#include "passes/access.h"

namespace smalti::mesh {
namespace {

constexpr uint32_t kLargestInlined = 4000;
constexpr int64_t kLargestTable = 16384;

/// The tensors of which an element decides where a block reads or writes, how often, or what it
/// masks.
BufferSet steering_tensors(const Block& body) {
  BufferSet found;
  ExprMap<Expr> values;
  std::array<ExprSet, 2> seen;
  const std::function<void(const Expr&, bool)> note = [&](const Expr& root, bool is_index) {
    visit(root, [&](const Expr& node) {
      // Only an index is sure to fit the table's words.
      if (node.op() == Op::Load && (node.type() == kInt32 || (is_index && node.type() == kInt64)))
        found.insert(node->buffer);
      if (values.contains(node) && seen[is_index ? 1 : 0].insert(node).second)
        note(values[node], is_index);
    });
  };
  visit(body, [&](const Stmt& stmt) {
    if (const auto* let = stmt.as<Let>()) values[let->variable] = let->value;
    if (const auto* loop = stmt.as<For>()) note(loop->extent, true);
    if (const auto* branch = stmt.as<If>()) note(branch->condition, false);
    for_each_expr(stmt, [&](const Expr& whole) {
      visit(whole, [&](const Expr& node) {
        if (node.op() == Op::Select) note(node.arg(0), false);
        if (!node->buffer || node->buffer->scope != Scope::Global) return;
        for (const Expr& index : node->args) note(index, true);
      });
    });
  });
  return found;
}

class Inliner {
 public:
  Inliner(Setting& setting, const Kernel& kernel)
      : setting_(setting), steering_(steering_tensors(kernel.body)), varying_{kernel.thread} {
    for (const Kernel& each : setting.function.kernels)
      written_.merge(written_tensors(setting.function, each));
    for (const Expr& scalar : setting.function.scalars()) varying_.insert(scalar);
  }

  Block run(const Block& block, ExprMap<Expr> values) {
    Block result;
    for (const Stmt& original : block) {
      const Stmt stmt = map_exprs(original, [&](const Expr& expr) {
        return rewrite(substitute(expr, values), [&](const Expr& node) { return looked_up(node); });
      });
      const auto* let = stmt.as<Let>();
      if (let != nullptr && !let->value->reads_memory && let->value->size < kLargestInlined) {
        values[let->variable] = let->value;
      } else if (stmt.kind() != StmtKind::Barrier) {
        if (const auto* loop = stmt.as<Parallel>())
          varying_.insert(loop->variables.begin(), loop->variables.end());
        if (defined_variable(stmt).defined()) varying_.insert(defined_variable(stmt));
        result.push_back(map_bodies(stmt, [&](const Block& body) { return run(body, values); }));
      }
    }
    return result;
  }

 private:
  Expr looked_up(const Expr& node) {
    // The words of a table of int64 have 32 bits, so a sum of them may be sure to fit.
    const Expr sum = unwrapped(node);
    if (sum.defined() && sum.type() == kInt64 && is_ring_operation(sum) &&
        setting_.tables.used_by(sum) && fits(Linear::of(sum), kInt64, Analyzer())) {
      return sum;
    }
    if (node.op() != Op::Load) return node;
    const Buffer& tensor = node->buffer;
    const auto is_shared = [&](const Expr& index) {
      return !index->reads_memory && !uses_any(index, varying_);
    };
    if (tensor->scope != Scope::Global || tensor->base || written_.contains(tensor) ||
        !steering_.contains(tensor) || !std::ranges::all_of(node->args, is_shared) ||
        has_safe_value(tensor)) {
      return node;
    }
    const Shape shape = shape_of(tensor, setting_);
    if (product(shape) > kLargestTable || product(shape) == 0) return node;
    Tables& tables = setting_.tables;
    auto table = std::ranges::find(tables, tensor, &Table::tensor);
    if (table == tables.end()) {
      table = tables.insert(
          table, {tensor, shape, make_tile(tensor->name, kInt32, Scope::Shared, {product(shape)}),
                  variable(tensor->name), true, std::vector<int32_t>(product(shape), 1)});
    }
    return cast(node.type(), Tables::lookup(*table, node->args));
  }

  bool has_safe_value(const Buffer& tensor) const {
    return std::ranges::any_of(setting_.function.kernels, [&](const Kernel& kernel) {
      return kernel.safe_values.contains(tensor);
    });
  }

  Setting& setting_;
  BufferSet steering_;
  BufferSet written_;
  ExprSet varying_;  ///< What differs within a block, or is not known when a step starts.
};

}  // namespace

Block inline_indices(const Block& block, Setting& setting, const Kernel& kernel) {
  return Inliner(setting, kernel).run(block, {});
}

}  // namespace smalti::mesh
