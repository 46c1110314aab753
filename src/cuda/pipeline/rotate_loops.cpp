// Keeps the tensor cores busy while a loop does its other work. If a pipelined loop has two wgmma
// products or more, and nothing later in it needs the last, that is put off until the next
// iteration's first has been issued; `place_waits` then lets both run behind the other work.
//
//   for k: s = q × k;  p = f(s);  o += p × v      ->    s = q × k;  p = f(s)
//                                                       for k: s = q × k;  o += p × v;  p = f(s)
//                                                       o += p × v
//
// Two consumer warpgroups also take turns to issue, so that one's products hide the other's work.
#include <algorithm>
#include <utility>

#include "cuda/passes.h"
#include "cuda/pipeline/rings.h"
#include "ir/walk.h"
#include "passes/access.h"

namespace smalti::cuda {
namespace {

struct Parts {
  Block head;
  Block middle;
  Block tail;
};

/// What follows the last product goes before it, if it can. Else `obstacle` is told why.
std::optional<Parts> split(const Lowering& state, const Block& body, std::string& obstacle) {
  const auto is_release = [&](const Stmt& stmt) { return released_ring(state, stmt) != nullptr; };
  const auto is_product = [](const Stmt& stmt) { return as_async_gemm(stmt) != nullptr; };
  auto head_end = std::find_if(body.begin(), body.end(), is_product);
  if (head_end == body.end()) return std::nullopt;
  head_end = std::find_if_not(head_end + 1, body.end(), is_release);
  auto tail = std::find_if(body.rbegin(), body.rend(), is_product).base() - 1;
  const auto tail_end = std::find_if_not(tail + 1, body.end(), is_release);
  while (tail - head_end >= kAcquiringStatements &&
         acquired_ring(state, tail[1 - kAcquiringStatements]) != nullptr)
    tail -= kAcquiringStatements;
  if (tail <= head_end) return std::nullopt;
  Parts parts{{body.begin(), head_end}, {head_end, tail}, {tail, tail_end}};
  const Block rest(tail_end, body.end());
  const ExprSet stages = variables_defined_in(parts.tail);
  bool must_follow =
      effects_of(rest).conflicts_with(effects_of(parts.tail)) ||
      contains(rest, [](const Stmt& stmt) { return stmt.kind() == StmtKind::Issue; });
  visit_exprs(rest, [&](const Expr& node) { must_follow = must_follow || stages.contains(node); });
  if (must_follow) {
    obstacle = "what follows it in the loop needs its result or its tiles";
    return std::nullopt;
  }
  append(parts.middle, rest);
  return parts;
}

/// Empty if the loop can be rotated.
std::string obstacle_to(const Lowering& state, const For& loop, const Parts& parts) {
  if (leaves_early(loop.body)) return "the loop may end early";
  if (contains(loop.body, [](const Stmt& stmt) {
        return stmt.kind() == StmtKind::Extern || as_issue(stmt, Meaning::MatrixWait) != nullptr;
      }))
    return "the program calls imported code, or waits for its products itself";
  if (effects_of(parts.head).conflicts_with(effects_of(parts.tail)))
    return "the loop's start depends on it";
  ExprSet earlier = variables_defined_in(parts.head);
  earlier.merge(variables_defined_in(parts.middle));
  bool independent = true;
  visit_exprs(parts.tail,
              [&](const Expr& node) { independent = independent && !earlier.contains(node); });
  const bool may_deadlock = contains(loop.body, [&](const Stmt& stmt) {
    const Ring* ring = acquired_ring(state, stmt);
    return ring != nullptr && !ring->allows_late_release();
  });

  // Both products' operands are now live at once, and a barrier would undo the overlap.
  Effects effects = effects_of(loop.body);
  int64_t registers = kWorkingRegisters;
  for (const Buffer& buffer : effects.writes) {
    if (buffer->scope == Scope::Shared && buffer->arrivals.empty())
      return "the loop writes the shared tile " + buffer->name;
    if (buffer->scope == Scope::Fragment)
      registers += registers_for(state.layout(buffer), buffer->type);
  }
  if (!independent) return "it uses a value from earlier in the iteration";
  if (may_deadlock) return "a tile is loaded in two places";
  const bool fits =
      registers <= cost::consumer_registers(state.machine, state.consumer_threads(), 1);
  return fits ? "" : "the loop's fragments would not fit the registers all at once";
}

/// Moves the statements that must wait for the tail, and those that depend on them, to the end.
Block with_dependents_last(const Block& middle, const Block& tail) {
  Effects blocked = effects_of(tail);
  ExprSet undefined;
  Block first;
  Block last;
  for (const Stmt& stmt : middle) {
    Effects effects = effects_of(stmt);
    bool waits = effects.conflicts_with(blocked) || stmt.kind() == StmtKind::Print;
    visit_exprs({stmt}, [&](const Expr& node) { waits = waits || undefined.contains(node); });
    (waits ? last : first).push_back(stmt);
    if (!waits) continue;
    blocked.reads.merge(effects.reads);
    blocked.writes.merge(effects.writes);
    undefined.merge(variables_defined_in({stmt}));
  }
  append(first, last);
  return first;
}

/// Named barriers by which two warpgroups issue in turn.
struct Turns {
  Block open;
  Block take;
  Block pass;
  Block close;
};

Turns make_turns(Lowering& state, const Site& site, const SourceLocation& at) {
  if (site.range.count != 2 * kWarpgroup || state.named_barriers > 8) return {};
  const int id = state.take_named_barrier(at);
  if (state.take_named_barrier(at) != id + 1) return {};
  const Expr group = site.thread / kWarpgroup;
  const Stmt take = issue(at, "bar.sync", {group + id, site.range.count});
  const Stmt pass = issue(at, "bar.arrive", {id + 1 - group, site.range.count});
  // The second group waits until its last pass has been taken. If it ran on and opened the loop
  // again, its two passes would complete the barrier between them.
  return {{Stmt(at, If{eq(group, 1), {pass}})},
          {take},
          {pass},
          {take, Stmt(at, If{eq(group, 0), {pass}})}};
}

}  // namespace

void rotate_loops(Lowering& state) {
  const bool is_wanted = std::exchange(state.kernel.plan.overlap, false) != false;
  if (!state.has_producer || !is_wanted) return;
  state.rewrite([&](const Stmt& stmt, const Site& site, Block& out) {
    out.push_back(stmt);
    const auto* loop = stmt.as<For>();
    if (loop == nullptr || loop->stages < 2) return;
    std::string obstacle;
    const auto parts = split(state, loop->body, obstacle);
    if (parts) obstacle = obstacle_to(state, *loop, *parts);
    if (!obstacle.empty())
      state.note(stmt.location(), "the loop's last product cannot overlap other work: " + obstacle);
    if (!parts || !obstacle.empty()) return;
    state.kernel.plan.overlap = true;
    const auto at = [&](const Block& block, const Expr& iteration) {
      return substitute(block, {{loop->variable, iteration}});
    };
    const Turns turns = make_turns(state, site, stmt.location());
    Block steady = turns.take;
    append(steady, at(parts->head, loop->variable + 1));
    append(steady, parts->tail);
    append(steady, turns.pass);
    append(steady, at(with_dependents_last(parts->middle, parts->tail), loop->variable + 1));

    Block first = parts->head;
    append(first, parts->middle);
    Block whole = turns.open;
    append(whole, duplicate(at(first, 0)));
    whole.push_back(
        stmt.with(For{loop->variable, loop->extent - 1, steady, loop->kind, loop->stages}));
    append(whole, turns.close);
    append(whole, duplicate(at(parts->tail, loop->extent - 1)));
    out.back() = stmt.with(If{loop->extent > 0, whole});
    state.note(stmt.location(), "the loop's last product overlaps the next iteration's work");
  });
}

}  // namespace smalti::cuda
