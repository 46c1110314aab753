// Restates loops in the forms that the later passes do best with.
//
// A serial loop over a fragment's rows joins the Parallel loop inside it:
//   for i: parallel j: x[i, j] = ...   ->   parallel i, j: x[i, j] = ...
// A loop that loads several shared tiles, or loads them by cases, becomes a load for each tile:
//   parallel j: if c: k[j] = K[j]; v[j] = V[j] else: k[j] = 0; v[j] = 0
//     ->   parallel j: k[j] = c ? K[j] : 0;  parallel j: v[j] = c ? V[j] : 0
// So does a branch that loads the same tiles on both sides.
// A loop over a corner of a product's fragment runs over all of it, and so can follow its layout:
//   parallel i in 32: c[32 + i] = ...   ->   parallel i in 64: if i >= 32: c[i] = ...
#include <algorithm>

#include "cuda/passes.h"
#include "cuda/pipeline/tile_loads.h"
#include "ir/walk.h"
#include "passes/access.h"

namespace smalti::cuda {
namespace {

bool indexes_fragment(const For& loop) {
  bool found = false;
  visit_exprs(loop.body, [&](const Expr& node) {
    found = found ||
            (node->buffer && node->buffer->scope == Scope::Fragment && uses(node, loop.variable));
  });
  return found;
}

/// Whether each step touches its own part of all that the loop writes.
bool has_separate_steps(const For& loop, const Function& function) {
  const BufferSet written = effects_of(loop.body).writes;
  BufferMap<ptrdiff_t> axes;
  bool separate = !leaves_early(loop.body) && !contains(loop.body, [](const Stmt& stmt) {
    return stmt.kind() > StmtKind::Store && stmt.kind() != StmtKind::If &&
           stmt.kind() != StmtKind::Parallel;
  });
  visit_exprs(loop.body, [&](const Expr& node) {
    if (!node->buffer || node->buffer->scope == Scope::Local) return;
    const Buffer& storage = storage_of(node->buffer);
    separate = separate && !function.may_alias.contains(storage);
    if (!written.contains(storage)) return;
    const auto index = std::ranges::find_if(
        node->args, [&](const Expr& each) { return same(each, loop.variable); });
    const ptrdiff_t axis = index - node->args.begin();
    separate = separate && index != node->args.end() && !node->buffer->base &&
               axes.try_emplace(storage, axis).first->second == axis;
  });
  return separate;
}

/// All of them or none, since a fragment that is used both whole and by rows suits neither layout.
Block join_row_loops(const Lowering& state) {
  bool is_possible = state.kernel.layouts.empty();
  Block joined = rewrite(state.kernel.body, [&](const Stmt& stmt, Block& out) {
    out.push_back(stmt);
    is_possible = is_possible && stmt.kind() != StmtKind::Gemm;
    const auto* loop = stmt.as<For>();
    if (loop == nullptr || !contains(loop->body, is_collective) || !indexes_fragment(*loop)) return;
    const auto* inner = loop->body.size() == 1 ? loop->body[0].as<Parallel>() : nullptr;
    is_possible = is_possible && inner != nullptr && !inner->layout && loop->extent.as_int() &&
                  loop->variable.type() == kInt32 && has_separate_steps(*loop, state.function);
    if (!is_possible) return;
    Parallel both = *inner;
    both.variables.insert(both.variables.begin(), loop->variable);
    both.extents.insert(both.extents.begin(), loop->extent);
    out.back() = loop->body[0].with(both);
  });
  return is_possible ? joined : state.kernel.body;
}

/// `operands` are the fragments that products use.
Stmt over_whole_fragment(const Stmt& stmt, const BufferSet& operands) {
  Parallel loop = *stmt.as<Parallel>();
  Expr element;
  bool is_alone = !loop.layout;
  visit_exprs(loop.body, [&](const Expr& node) {
    if (!node->buffer || node->buffer->scope != Scope::Fragment) return;
    if (!element.defined()) element = address(node->buffer, node->args);
    is_alone = is_alone && same(element, address(node->buffer, node->args));
  });
  if (!is_alone || !element.defined() || !operands.contains(element->buffer) ||
      element->args.size() != loop.variables.size()) {
    return stmt;
  }
  const Shape shape = static_shape(element->buffer);
  ExprMap<Expr> moved;
  Expr inside = bool_constant(true);
  int64_t points = 1;
  bool is_shifted = false;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const Expr& counter = loop.variables[axis];
    const Linear start = Linear::of(element.arg(axis)) - Linear::of(counter);
    const int64_t extent = *loop.extents[axis].as_int();
    if (!start.is_constant() || start.constant() < 0 || start.constant() + extent > shape[axis])
      return stmt;
    moved[counter] = counter - start.constant();
    if (start.constant() > 0) inside = inside && counter >= start.constant();
    if (start.constant() + extent < shape[axis])
      inside = inside && counter < start.constant() + extent;
    is_shifted = is_shifted || start.constant() > 0;
    points *= extent;
    loop.extents[axis] = shape[axis];
  }
  if (!is_shifted || 4 * points < product(shape)) return stmt;
  const Block body = rewrite_exprs(substitute(loop.body, moved), [&](const Expr& node) {
    return node->buffer == element->buffer ? with_args(node, loop.variables) : node;
  });
  loop.body = {stmt.with(If{inside, body})};
  return stmt.with(loop);
}

/// The block as stores alone, with its variables written out and its branches as choices.
std::optional<std::vector<Store>> as_stores(const Block& block, ExprMap<Expr> values) {
  constexpr uint32_t kLongest = 256;
  std::vector<Store> stores;
  for (const Stmt& stmt : block) {
    if (const auto* let = stmt.as<Let>()) {
      const Expr value = substitute(let->value, values);
      if (value->size > kLongest) return std::nullopt;
      values[let->variable] = value;
    } else if (const auto* store = stmt.as<Store>()) {
      stores.push_back({substitute(store->target, values), substitute(store->value, values)});
    } else if (const auto* branch = stmt.as<If>()) {
      const auto first = as_stores(branch->then_body, values);
      const auto second = as_stores(branch->else_body, values);
      if (!first || !second ||
          !std::ranges::equal(*first, *second, same, &Store::target, &Store::target))
        return std::nullopt;
      const Expr condition = substitute(branch->condition, values);
      for (size_t i = 0; i < first->size(); ++i) {
        const Expr& a = (*first)[i].value;
        const Expr& b = (*second)[i].value;
        // Only the whole value of a store may overflow.
        const auto may_wrap = [](const Expr& e) {
          return e.type().is_index() && e.op() >= Op::Add;
        };
        if (may_wrap(a) || may_wrap(b)) return std::nullopt;
        stores.push_back({(*first)[i].target, a.op() == Op::Constant ? select(!condition, b, a)
                                                                     : select(condition, a, b)});
      }
    } else {
      return std::nullopt;
    }
  }
  return stores;
}

/// A branch that stores to one place on both sides becomes one store, which can be wide.
Stmt with_one_store(const Stmt& stmt) {
  Parallel loop = *stmt.as<Parallel>();
  const auto* branch = loop.body.empty() ? nullptr : loop.body.back().as<If>();
  if (branch == nullptr || branch->then_body.size() != 1 || branch->else_body.size() != 1)
    return stmt;
  const auto stores = as_stores({loop.body.back()}, {});
  if (!stores || stores->size() != 1 || stores->front().target->buffer->scope > Scope::Shared)
    return stmt;
  loop.body.back() = loop.body.back().with(stores->front());
  return stmt.with(loop);
}

void split_gather(const Stmt& stmt, Block& out) {
  const Parallel& loop = *stmt.as<Parallel>();
  const Effects effects = effects_of(stmt);
  const auto is_tile = [&](const Buffer& buffer) {
    return buffer->scope == Scope::Shared && !effects.reads.contains(buffer);
  };
  const auto stores = std::ranges::all_of(effects.writes, is_tile) && !loaded_tile(stmt)
                          ? as_stores(loop.body, {})
                          : std::nullopt;
  if (!stores || stores->size() != effects.writes.size() ||
      !std::ranges::all_of(*stores, only_loads, &Store::value)) {
    return out.push_back(stmt);
  }
  for (const Store& store : *stores) {
    Parallel part = loop;
    part.body = {stmt.with(store)};
    append(out, duplicate({stmt.with(part)}));
  }
}

/// A side of a branch that has only Lets and then loads: each load after those Lets.
std::vector<Block> loads_after_lets(const Block& side) {
  const auto first =
      std::ranges::find_if(side, [](const Stmt& stmt) { return stmt.kind() != StmtKind::Let; });
  std::vector<Block> loads;
  for (auto stmt = first; stmt != side.end(); ++stmt) {
    if (!loaded_tile(*stmt)) return {};
    loads.emplace_back(side.begin(), first).push_back(*stmt);
  }
  return loads;
}

void split_branch(const Stmt& stmt, Block& out) {
  const If& branch = *stmt.as<If>();
  const std::vector<Block> first = loads_after_lets(branch.then_body);
  const std::vector<Block> second = loads_after_lets(branch.else_body);
  const auto tile_of = [](const Block& load) { return loaded_tile(load.back()); };
  if (first.size() < 2 || !std::ranges::equal(first, second, {}, tile_of, tile_of))
    return out.push_back(stmt);
  const Effects effects = effects_of(stmt);
  if (Effects{effects.reads}.conflicts_with({{}, effects.writes})) return out.push_back(stmt);
  for (size_t i = 0; i < first.size(); ++i)
    append(out, duplicate({stmt.with(If{branch.condition, first[i], second[i]})}));
}

}  // namespace

void reshape_loops(Lowering& state) {
  BufferSet operands;
  visit(state.kernel.body, [&](const Stmt& stmt) {
    if (const auto* gemm = stmt.as<Gemm>()) operands.insert({gemm->a.buffer(), gemm->c.buffer()});
  });
  state.kernel.body = rewrite(join_row_loops(state), [&](const Stmt& stmt, Block& out) {
    if (stmt.kind() == StmtKind::Parallel)
      return split_gather(with_one_store(over_whole_fragment(stmt, operands)), out);
    if (stmt.kind() == StmtKind::If) return split_branch(stmt, out);
    out.push_back(stmt);
  });
}

}  // namespace smalti::cuda
