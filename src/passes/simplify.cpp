#include "passes/simplify.h"

#include <algorithm>

#include "ir/walk.h"

namespace smalti {
namespace {

/// Longer values keep their variable, so that chains of them cannot grow exponentially.
constexpr uint32_t kLongestInlined = 48;

bool is_inlined(const Expr& value) {
  if (value->args.empty() && !value->buffer) return true;
  const auto is_slow = [](const Expr& node) {
    return (node.op() == Op::Div || node.op() == Op::Mod) && !node.arg(1).as_int();
  };
  return (value.type().is_index() || value.type().is_bool()) && !value->reads_memory &&
         value->size <= kLongestInlined && !contains(value, is_slow);
}

class BlockSimplifier {
 public:
  explicit BlockSimplifier(Analyzer& analyzer) : analyzer_(analyzer) {}

  Block run(const Block& block) {
    const Analyzer::Scope scope(analyzer_);
    Block result;
    add(block, result);
    return result;
  }

 private:
  void add(const Block& block, Block& out) {
    for (const Stmt& stmt : block) {
      add(map_exprs(stmt,
                    [&](const Expr& e) { return analyzer_.simplify(substitute(e, values_)); }),
          out);
    }
  }

  void add(const Stmt& stmt, Block& out) {
    if (const auto* let = stmt.as<Let>()) {
      if (is_inlined(let->value)) {
        values_.insert_or_assign(let->variable, let->value);
        return;
      }
      analyzer_.enter(stmt);
    } else if (const auto* store = stmt.as<Store>()) {
      if (store->value.op() == Op::Load && same(store->value, load(store->target))) return;
    } else if (const auto* check = stmt.as<Assert>()) {
      if (check->condition.is_int(1)) return;
    } else if (const auto* branch = stmt.as<If>()) {
      if (const auto known = branch->condition.as_int()) {
        add(*known != 0 ? branch->then_body : branch->else_body, out);
        return;
      }
    } else if (const auto* loop = stmt.as<For>()) {
      if (analyzer_.bounds(loop->extent).high <= 0) return;
      if (loop->extent.is_int(1) && loop->stages == 0 && !leaves_early(loop->body)) {
        values_.insert_or_assign(loop->variable, 0);
        add(loop->body, out);
        return;
      }
    }
    bool has_body = false;
    bool has_work = stmt.kind() == StmtKind::While;
    const Stmt result = map_bodies_in_context(stmt, analyzer_, [&](const Block& body) {
      Block simplified = run(body);
      has_body = true;
      has_work = has_work || std::any_of(simplified.begin(), simplified.end(),
                                         [](const Stmt& s) { return s.kind() != StmtKind::Let; });
      return simplified;
    });
    if (has_work || !has_body) out.push_back(result);
  }

  Analyzer& analyzer_;
  ExprMap<Expr> values_;
};

Block without_unused_variables(const Block& block, ExprSet& used) {
  Block result;
  for (auto stmt = block.rbegin(); stmt != block.rend(); ++stmt) {
    if (const auto* let = stmt->as<Let>(); let != nullptr && !used.contains(let->variable))
      continue;
    result.push_back(
        map_bodies(*stmt, [&](const Block& body) { return without_unused_variables(body, used); }));
    for_each_expr(*stmt, [&](const Expr& expr) {
      visit(expr, [&](const Expr& node) {
        if (node.op() == Op::Variable) used.insert(node);
      });
    });
  }
  std::reverse(result.begin(), result.end());
  return result;
}

}  // namespace

Block simplify(const Block& block, Analyzer& analyzer) {
  ExprSet used;
  return without_unused_variables(BlockSimplifier(analyzer).run(block), used);
}

Function simplify(const Function& function) {
  Function result = function;
  for (Kernel& kernel : result.kernels) {
    Analyzer analyzer(function, kernel);
    kernel.body = simplify(kernel.body, analyzer);
  }
  return result;
}

}  // namespace smalti
