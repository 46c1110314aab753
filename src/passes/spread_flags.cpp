#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "ir/walk.h"
#include "passes/access.h"
#include "passes/canonical.h"
#include "passes/liveness.h"

namespace smalti {
namespace {

bool mentions(const Expr& expr, const Buffer& buffer) {
  return contains(expr, [&](const Expr& node) { return node->buffer == buffer; });
}

/// Whether the loop only sets the flag to constants, or merges conditions into it.
bool only_raises(const Block& body, const Buffer& flag) {
  return !contains(body, [&](const Stmt& stmt) {
    const auto* store = stmt.as<Store>();
    if (store == nullptr || store->target->buffer != flag) {
      bool reads = false;
      for_each_expr(stmt, [&](const Expr& expr) { reads = reads || mentions(expr, flag); });
      return reads;
    }
    const Expr& value = store->value;
    const bool merges = (value.op() == Op::And || value.op() == Op::Or) &&
                        value.arg(0)->buffer == flag && !mentions(value.arg(1), flag);
    return !merges && value.op() != Op::Constant;
  });
}

/// The element of the fragment that each iteration is about, if they all name just one, and from
/// their counters alone.
Expr element_in(const Parallel& loop, const Buffer& fragment) {
  ExprMap<Expr> lets;
  ExprSet elements;
  visit(loop.body, [&](const Stmt& stmt) {
    if (const auto* let = stmt.as<Let>()) lets[let->variable] = substitute(let->value, lets);
  });
  visit_exprs(loop.body, [&](const Expr& node) {
    if (node->buffer == fragment) elements.insert(substitute(address(fragment, node->args), lets));
  });
  if (elements.size() != 1) return {};
  const Expr& element = *elements.begin();
  const bool is_placed = std::ranges::none_of(element->args, [&](const Expr& index) {
    return index->reads_memory || uses_any(index, variables_defined_in(loop.body));
  });
  return is_placed ? element : Expr();
}

Stmt with_element(const Stmt& stmt, const Buffer& flag, const Buffer& spread, const Expr& element) {
  return rewrite_exprs({stmt}, [&](const Expr& node) {
    return node->buffer == flag ? with_buffer(node, spread, element->args) : node;
  })[0];
}

/// A condition around nothing but Parallel loops, as one inside each.
Block as_loops(const Stmt& stmt, const Buffer& flag) {
  const auto* branch = stmt.as<If>();
  if (branch == nullptr || !branch->else_body.empty()) return {stmt};
  Block loops;
  for (const Stmt& each : branch->then_body) {
    if (each.kind() != StmtKind::Parallel) return {stmt};
    loops.push_back(map_bodies(each, [&](const Block& body) {
      return Block{stmt.with(If{branch->condition, body})};
    }));
  }
  const bool reads_more = contains(
      branch->condition, [&](const Expr& node) { return node->buffer && node->buffer != flag; });
  return reads_more ? Block{stmt} : loops;
}

class Spreader {
 public:
  Spreader(Function& function, Kernel& kernel) : function_(function), kernel_(kernel) {}

  Block spread(const Block& given) {
    Block block = given;
    for (size_t i = 0; i + 1 < block.size(); ++i) {
      if (auto changed = from(block, i)) block = *changed;
    }
    for (Stmt& stmt : block) {
      if (stmt.kind() != StmtKind::Parallel && contains({stmt}, is_collective))
        stmt = map_bodies(stmt, [&](const Block& body) { return spread(body); });
    }
    return block;
  }

 private:
  /// The block, changed, if a flag is set at `start` and raised by the loop after it.
  std::optional<Block> from(const Block& block, size_t start) {
    const auto* reset = block[start].as<Store>();
    const auto* loop = block[start + 1].as<Parallel>();
    if (reset == nullptr || loop == nullptr || reset->value.op() != Op::Constant) return {};
    const Buffer& flag = reset->target->buffer;
    if (flag->scope != Scope::Local || flag->base || static_shape(flag) != Shape{1} ||
        !effects_of(loop->body).writes.contains(flag) || !only_raises(loop->body, flag)) {
      return {};
    }
    // Each thread runs the whole of a loop that writes only Local buffers.
    const auto is_local = [](const Buffer& buffer) { return buffer->scope == Scope::Local; };
    if (std::ranges::all_of(effects_of(loop->body).writes, is_local)) return {};
    const Block rest(block.begin() + static_cast<ptrdiff_t>(start) + 2, block.end());
    if (!reads_old_contents(rest, flag) || effects_of(rest).writes.contains(flag) ||
        count_mentions(kernel_.body, flag) !=
            count_mentions({block.begin() + static_cast<ptrdiff_t>(start), block.end()}, flag)) {
      return {};
    }
    int64_t points = 1;
    for (const Expr& extent : loop->extents) points *= extent.as_int().value_or(0);
    for (const Buffer& fragment : std::vector(kernel_.buffers)) {
      if (fragment->scope != Scope::Fragment || kernel_.layouts.contains(fragment) ||
          product(static_shape(fragment)) != points) {
        continue;
      }
      if (auto changed = along(fragment, flag, block, start)) return changed;
    }
    return {};
  }

  static int count_mentions(const Block& block, const Buffer& flag) {
    int count = 0;
    visit_exprs(block, [&](const Expr& node) {
      count += node->buffer && storage_of(node->buffer) == flag ? 1 : 0;
    });
    return count;
  }

  std::optional<Block> along(const Buffer& fragment, const Buffer& flag, const Block& block,
                             size_t start) {
    BufferNode node = *flag;
    node.scope = Scope::Fragment;
    node.shape = fragment->shape;
    const Buffer spread = make_buffer(node);
    Block out(block.begin(), block.begin() + static_cast<ptrdiff_t>(start));
    out.push_back(block[start].with(Fill{Region::whole(spread), block[start].as<Store>()->value}));
    for (size_t i = start + 1; i < block.size(); ++i) {
      if (!effects_of(block[i]).touches(flag)) {
        out.push_back(block[i]);
        continue;
      }
      for (const Stmt& stmt : as_loops(block[i], flag)) {
        const auto* loop = stmt.as<Parallel>();
        const Expr element = loop != nullptr ? element_in(*loop, fragment) : Expr();
        if (!element.defined()) return {};
        out.push_back(with_element(stmt, flag, spread, element));
      }
    }
    kernel_.buffers.push_back(spread);
    function_.notes.push_back(
        {block[start + 1].location(),
         fmt::format("{} outlives an iteration of T.Parallel, so there is one for each element of "
                     "{}, and not one for each thread",
                     flag->name, fragment->name),
         true});
    return out;
  }

  Function& function_;
  Kernel& kernel_;
};

}  // namespace

Function spread_flags(const Function& function) {
  Function result = function;
  for (Kernel& kernel : result.kernels) kernel.body = Spreader(result, kernel).spread(kernel.body);
  return result;
}

}  // namespace smalti
