#include <algorithm>
#include <optional>

#include "ir/walk.h"
#include "passes/canonical.h"

namespace smalti {
namespace {

template <typename Kind>
const Kind* only(const Block& block) {
  return block.size() == 1 ? block[0].as<Kind>() : nullptr;
}

bool is_one(const Expr& value) {
  return value.op() == Op::Constant && value->value().as_double() == 1;
}

/// A loop that sets a flag if any of a fragment's elements is not 1.
struct Search {
  Buffer factors;
  const Store* raise = nullptr;
};

std::optional<Search> as_search(const Stmt& stmt) {
  const auto* loop = stmt.as<Parallel>();
  const auto* branch = loop != nullptr ? only<If>(loop->body) : nullptr;
  const auto* raise = branch != nullptr ? only<Store>(branch->then_body) : nullptr;
  if (raise == nullptr || !branch->else_body.empty() || branch->condition.op() != Op::Ne ||
      raise->value.op() != Op::Constant || !is_one(branch->condition.arg(1)))
    return std::nullopt;
  const Expr& factor = branch->condition.arg(0);
  const Buffer& flag = raise->target->buffer;
  if (factor.op() != Op::Load || factor->buffer->scope != Scope::Fragment ||
      !factor.type().is_float() || !std::ranges::equal(factor->args, loop->variables, same) ||
      !std::ranges::equal(factor->buffer->shape, loop->extents, same) ||
      flag->scope != Scope::Local || flag->base || static_shape(flag) != Shape{1})
    return std::nullopt;
  return Search{factor->buffer, raise};
}

/// A loop of `x *= factor`, with each product under a test of its own factor.
std::optional<Stmt> guarded(const Stmt& stmt, const Buffer& factors) {
  const auto* loop = stmt.as<Parallel>();
  const auto* store = loop != nullptr ? only<Store>(loop->body) : nullptr;
  if (store == nullptr || store->value.op() != Op::Mul ||
      storage_of(store->target->buffer) == storage_of(factors))
    return std::nullopt;
  const Expr& factor = store->value.arg(1);
  if (!same(store->value.arg(0), load(store->target)) || factor.op() != Op::Load ||
      factor->buffer != factors)
    return std::nullopt;
  const Stmt test = stmt.with(If{ne(factor, float_constant(factor.type(), 1)), loop->body});
  return map_bodies(stmt, [&](const Block&) { return Block{test}; });
}

int count_reads(const Block& block, const Buffer& flag) {
  int count = 0;
  visit_exprs(block, [&](const Expr& node) {
    count += node->buffer && storage_of(node->buffer) == flag ? 1 : 0;
  });
  visit(block, [&](const Stmt& stmt) {
    const auto* store = stmt.as<Store>();
    count -= store != nullptr && store->target->buffer == flag ? 1 : 0;
  });
  return count;
}

/// What stands for a search and the branch on its flag.
std::optional<Block> localised(const Stmt& first, const Stmt& second, const Block& kernel) {
  const std::optional<Search> search = as_search(first);
  const auto* branch = second.as<If>();
  if (!search || branch == nullptr || !branch->else_body.empty()) return std::nullopt;
  const Buffer& flag = search->raise->target->buffer;
  const Expr once_raised = rewrite(branch->condition, [&](const Expr& node) {
    return node->buffer == flag ? search->raise->value : node;
  });
  if (!once_raised.is_int(1) || count_reads(kernel, flag) != count_reads({second}, flag))
    return std::nullopt;
  Block loops;
  for (const Stmt& stmt : branch->then_body) {
    const std::optional<Stmt> loop = guarded(stmt, search->factors);
    if (!loop || count_reads({stmt}, flag) > 0) return std::nullopt;
    loops.push_back(*loop);
  }
  return loops;
}

Block localise(const Block& block, const Block& kernel) {
  Block out;
  for (size_t i = 0; i < block.size(); ++i) {
    const auto loops =
        i + 1 < block.size() ? localised(block[i], block[i + 1], kernel) : std::nullopt;
    if (loops) {
      append(out, *loops);
      ++i;
    } else {
      out.push_back(
          map_bodies(block[i], [&](const Block& body) { return localise(body, kernel); }));
    }
  }
  return out;
}

}  // namespace

Function localise_rescaling(const Function& function) {
  Function result = function;
  for (Kernel& kernel : result.kernels) kernel.body = localise(kernel.body, kernel.body);
  return result;
}

}  // namespace smalti
