#include "cpu/products/nested_reads.h"

#include <algorithm>

#include "arith/linear.h"
#include "cpu/loops/lanes.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/guard_accesses.h"

namespace smalti::cpu {
namespace {

constexpr int64_t kWidestGap = 1024;  ///< In elements, between loads that make one run.

class Reads {
 public:
  Reads(Analyzer& analyzer, const std::function<Block(const ReadBox&)>& request)
      : analyzer_(analyzer), request_(request) {}

  /// Adds the requests for boxes that have their rows to `out`, and gives the other boxes.
  std::vector<ReadBox> collect(const Block& block, Block& out) {
    std::vector<ReadBox> open;
    ExprMap<Expr> values;
    for (const Stmt& stmt : block) {
      std::vector<ReadBox> found;
      if (const auto* let = stmt.as<Let>(); let != nullptr && !let->value->reads_memory) {
        values[let->variable] = substitute(let->value, values);
        out.push_back(stmt);
      } else if (defined_variable(stmt).defined() && stmt.kind() != StmtKind::For) {
        break;
      } else if (const auto* parallel = stmt.as<Parallel>()) {
        found = of_parallel(*parallel);
      } else if (const auto* branch = stmt.as<If>()) {
        if (!branch->condition->reads_memory)
          found = under(stmt, branch->condition, {}, branch->then_body, out);
      } else if (const auto* loop = stmt.as<For>();
                 loop != nullptr && !loop->extent->reads_memory) {
        const Stmt last =
            stmt.with(Let{loop->variable, cast(loop->variable.type(), loop->extent - 1)});
        found = under(stmt, loop->extent > 0, {last}, loop->body, out);
        for (ReadBox& box : found) grow(box, loop->variable, loop->extent);
      }
      for (const ReadBox& box : found) {
        if (box.rows.is_int(1)) {
          open.push_back({substitute(box.first, values), substitute(box.columns, values)});
        } else {
          append(out, request_(box));
        }
      }
    }
    return open;
  }

 private:
  std::vector<ReadBox> under(const Stmt& stmt, const Expr& condition, Block inside,
                             const Block& body, Block& out) {
    std::vector<ReadBox> open = collect(body, inside);
    if (contains(inside, [](const Stmt& each) { return each.kind() == StmtKind::Extern; }))
      out.push_back(stmt.with(If{condition, inside}));
    // A divisor may be safe only where the condition holds.
    const auto divides = [](const Expr& node) {
      constexpr std::array kDivisions{Op::Div, Op::Mod, Op::TruncDiv, Op::TruncMod};
      return std::ranges::count(kDivisions, node.op()) > 0 && !node.arg(1).as_int();
    };
    std::erase_if(open, [&](const ReadBox& box) { return contains(box.first, divides); });
    return open;
  }

  std::optional<int64_t> gap(const Expr& from, const Expr& to) const {
    return analyzer_.simplify(element_offset(to) - element_offset(from)).as_int();
  }

  /// Of a loop with one axis. Loads a little apart become one run.
  std::vector<ReadBox> of_parallel(const Parallel& loop) const {
    std::vector<ReadBox> boxes;
    if (loop.variables.size() != 1 || loop.extents[0]->reads_memory) return boxes;
    const Expr& lane = loop.variables[0];
    const ExprSet inner = variables_defined_in(loop.body);
    visit_exprs(loop.body, [&](const Expr& node) {
      if (node.op() != Op::Load || node->buffer->scope != Scope::Global) return;
      const Expr element = address(node->buffer, node->args);
      if (element->reads_memory || uses_any(element, inner)) return;
      const Expr first = at(element, lane, 0);
      if (gap(first, at(element, lane, 1)) != 1) return;
      for (ReadBox& box : boxes) {
        if (box.first->buffer != first->buffer) continue;
        const int64_t further = gap(box.first, first).value_or(-1);
        if (further >= 0 && further <= kWidestGap)
          box.columns = maximum(box.columns, loop.extents[0] + further);
        return;
      }
      boxes.push_back({first, loop.extents[0]});
    });
    return boxes;
  }

  static Expr at(const Expr& expr, const Expr& counter, const Expr& value) {
    return substitute(expr, {{counter, cast(counter.type(), value)}});
  }

  void grow(ReadBox& box, const Expr& counter, const Expr& extent) const {
    box.columns = at(box.columns, counter, 0);
    const Expr offset = analyzer_.simplify(element_offset(box.first));
    if (!uses(offset, counter) || !is_affine(offset, counter)) {
      box.first = at(box.first, counter, extent - 1);
      return;
    }
    box.first = at(box.first, counter, 0);
    const Expr step = analyzer_.simplify(at(offset, counter, 1) - at(offset, counter, 0));
    const int64_t known = step.as_int().value_or(0);
    if (known > 0 && known <= box.columns.as_int().value_or(0)) {
      box.columns = cast(kInt64, box.columns) + (cast(kInt64, extent) - 1) * known;
    } else {
      box.pitch = step;
      box.rows = extent;
    }
  }

  Analyzer& analyzer_;
  const std::function<Block(const ReadBox&)>& request_;
};

}  // namespace

Block nested_reads(const Stmt& nest, Analyzer& analyzer,
                   const std::function<Block(const ReadBox&)>& request) {
  Block out;
  for (const ReadBox& box : Reads(analyzer, request).collect({nest}, out))
    append(out, request(box));
  return out;
}

}  // namespace smalti::cpu
