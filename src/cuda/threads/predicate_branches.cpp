// The native compiler moves no load across a branch, so in a loop with a branch each load waits for
// the one before. Two passes over per-thread code mend that.
//
// Loads of read-only tensors leave short branches, while accesses are not yet guarded:
//   if inside: sum += X[i]   ->   x = inside ? X[i] : 0; if inside: sum += x
// Nested branches that only assign variables become choices (if-conversion). That comes after the
// last simplification, which would spell their conditions out at every use:
//   if a: (if b: best = x)   ->   both = a and b; best = both ? x : best
#include <algorithm>

#include "cuda/passes.h"
#include "cuda/threads/changes.h"
#include "ir/walk.h"
#include "passes/access.h"

namespace smalti::cuda {
namespace {

/// Adds the branch to `out`, after the loads that it is sure to make on either side.
void lift_loads(const Stmt& stmt, const BufferSet& written, Block& out) {
  const Changes changes(stmt, written);
  const Expr& condition = stmt.as<If>()->condition;
  Expr taken = condition;
  ExprMap<Expr> lifted;
  const std::function<Expr(const Expr&)> lift = [&](const Expr& node) {
    if (!node->reads_memory) return node;
    const bool is_masked = node.op() == Op::Select && node.arg(2).op() == Op::Constant &&
                           changes.allow(node.arg(1)) && changes.spare(node.arg(0));
    if (is_masked || changes.allow(node)) {
      const Expr value = is_masked ? select(taken && node.arg(0), node.arg(1), node.arg(2))
                                   : select(taken, node, constant({node.type(), 0}));
      Expr& name = lifted[value];
      if (!name.defined())
        out.push_back(stmt.with(Let{name = variable("loaded", node.type()), value}));
      return name;
    }
    std::vector<Expr> args = node->args;
    std::transform(args.begin(), is_lazy(node.op()) ? args.begin() + 1 : args.end(), args.begin(),
                   lift);
    return with_args(node, args);
  };
  const Stmt rest = map_bodies(stmt, [&](const Block& side) {
    Block result;
    for (const Stmt& each : side) result.push_back(map_exprs(each, lift));
    taken = !condition;
    return result;
  });
  out.push_back(rest);
}

/// Whether it has few statements, which write only registers.
bool is_short_branch(const Stmt& stmt) {
  constexpr int kMostStatements = 20;
  const auto* branch = stmt.as<If>();
  if (branch == nullptr || contains(branch->condition, [](const Expr& node) {
        return node->buffer && node->buffer->scope <= Scope::Shared;
      })) {
    return false;
  }
  int count = 0;
  return !contains({stmt}, [&](const Stmt& each) {
    const auto* store = each.as<Store>();
    return ++count > kMostStatements ||
           (each.kind() > StmtKind::Store && each.kind() != StmtKind::If) ||
           (store != nullptr && store->target->buffer->scope <= Scope::Shared);
  });
}

/// Whether the branch has another inside it, and both sides of each can be computed for little. The
/// native compiler converts a lone branch itself.
bool is_convertible(const Stmt& stmt, const BufferSet& assigned) {
  int branches = 0;
  visit({stmt}, [&](const Stmt& each) { branches += each.kind() == StmtKind::If ? 1 : 0; });
  bool is_cheap = true;
  visit_exprs({stmt}, [&](const Expr& node) {
    const Op op = node.op();
    const bool divides =
        op >= Op::Div && op <= Op::TruncMod && (node.type().is_float() || !node.arg(1).as_int());
    is_cheap = is_cheap && !divides && !is_float_function(op) &&
               (!node->buffer || assigned.contains(node->buffer));
  });
  return branches > 1 && is_cheap;
}

void convert(const Stmt& stmt, const Expr& taken, Block& out) {
  const auto named = [&](const char* name, const Expr& value) {
    out.push_back(stmt.with(Let{variable(name, kBool), value}));
    return out.back().as<Let>()->variable;
  };
  if (const auto* store = stmt.as<Store>()) {
    const Expr value = select(taken, store->value, load(store->target));
    out.push_back(stmt.with(Store{store->target, value}));
  } else if (const auto* branch = stmt.as<If>()) {
    const Expr holds = named("holds", branch->condition);
    for (const auto& [side, test] :
         {std::pair(&branch->then_body, holds), std::pair(&branch->else_body, !holds)}) {
      const Expr inside = side->empty() ? taken : named("taken", taken && test);
      for (const Stmt& each : *side) convert(each, inside, out);
    }
  } else {
    out.push_back(stmt);
  }
}

/// `assigned` has the variables that hold a value where the block starts.
Block convert_in_loops(const Block& block, BufferSet assigned, bool in_loop) {
  Block out;
  for (const Stmt& stmt : block) {
    if (in_loop && is_short_branch(stmt) && is_convertible(stmt, assigned)) {
      convert(stmt, bool_constant(true), out);
      continue;
    }
    out.push_back(map_bodies(stmt, [&](const Block& body) {
      return convert_in_loops(body, assigned, in_loop || stmt.kind() == StmtKind::For);
    }));
    if (const auto* store = stmt.as<Store>()) {
      const Buffer& target = store->target->buffer;
      if (target->scope == Scope::Local && !target->base && static_shape(target)[0] == 1)
        assigned.insert(target);
    }
  }
  return out;
}

Block lift_in_loops(const Block& block, const BufferSet& written, bool in_loop) {
  Block out;
  for (const Stmt& stmt : block) {
    const Stmt inside = map_bodies(stmt, [&](const Block& body) {
      return lift_in_loops(body, written, in_loop || stmt.kind() == StmtKind::For);
    });
    if (in_loop && is_short_branch(inside)) {
      lift_loads(inside, written, out);
    } else {
      out.push_back(inside);
    }
  }
  return out;
}

}  // namespace

void lift_loads_from_branches(Lowering& state) {
  const Block body = state.kernel.body;
  state.kernel.body = lift_in_loops(body, written_tensors(state.function, state.kernel), false);
}

void convert_branches(Lowering& state) {
  const Block body = state.kernel.body;
  state.kernel.body = convert_in_loops(body, {}, false);
}

}  // namespace smalti::cuda
