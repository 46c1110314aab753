#include "cuda/threads/widen_loops.h"

#include <algorithm>

#include "cuda/occupancy.h"
#include "cuda/pipeline/owners.h"
#include "cuda/threads/vectorise.h"
#include "ir/walk.h"
#include "passes/access.h"

namespace smalti::cuda {
namespace {

/// Whether the order of a thread's own steps cannot matter to memory: what they write, they name
/// always by the same index.
bool is_independent(const For& loop) {
  const auto orders = [](const Stmt& stmt) {
    const auto* atomic = stmt.as<Atomic>();
    return (stmt.kind() > StmtKind::Atomic && stmt.kind() != StmtKind::If) ||
           (atomic != nullptr && atomic->order != MemoryOrder::Relaxed);
  };
  if (loop.extent.as_int().value_or(0) < 1 || contains(loop.body, orders)) return false;
  const BufferSet written = effects_of(loop.body).writes;
  BufferMap<Expr> elements;
  bool is_alike = true;
  visit_exprs(loop.body, [&](const Expr& node) {
    if (!node->buffer || node->buffer->scope > Scope::Shared ||
        !written.contains(storage_of(node->buffer))) {
      return;
    }
    const Expr element = address(node->buffer, node->args);
    is_alike = is_alike &&
               same(elements.try_emplace(storage_of(node->buffer), element).first->second, element);
  });
  return is_alike;
}

Stmt widened(Lowering& state, const Stmt& stmt, Analyzer& analyzer, bool is_async) {
  const For& loop = *stmt.as<For>();
  const int64_t count = *loop.extent.as_int();
  int64_t lanes = useful_lanes(loop.body, count);
  // No load can start before the stores of the run before, since the two might meet.
  const Effects effects = effects_of(stmt);
  if (Effects{effects.reads}.touches(Scope::Shared) &&
      Effects{effects.writes}.touches(Scope::Shared) && is_underfilled(state))
    lanes = std::min<int64_t>(count & -count, 8 * lanes);
  return in_runs(
      state, stmt, count, lanes, loop.kind != LoopKind::Serial, analyzer,
      [&](const Expr& slot, Run& run) {
        run.body = substitute(loop.body, {{loop.variable, cast(loop.variable.type(), slot)}});
        run.widens_tensors = loop.kind == LoopKind::Vectorized;
        run.is_async = is_async;
      });
}

class NestCopier {
 public:
  explicit NestCopier(Lowering& state) : state_(state), analyzer_(state.function, state.kernel) {}

  Block convert(const Block& block) {
    const Analyzer::Scope scope(analyzer_);
    Block out;
    for (const Stmt& stmt : block) {
      if (stmt.kind() == StmtKind::For && is_copy_nest(stmt)) {
        append(out, rewrite_in_context({stmt}, analyzer_, [&](const Stmt& each, Block& nest) {
                 const auto* loop = each.as<For>();
                 const bool is_vector =
                     loop != nullptr && loop->kind == LoopKind::Vectorized && is_independent(*loop);
                 nest.push_back(is_vector ? widened(state_, each, analyzer_, true) : each);
               }));
        append(out, {issue(stmt.location(), "cp.async.commit"),
                     issue(stmt.location(), "cp.async.wait", {0})});
        continue;
      }
      out.push_back(stmt.kind() == StmtKind::Parallel
                        ? stmt
                        : map_bodies_in_context(stmt, analyzer_,
                                                [&](const Block& body) { return convert(body); }));
      if (stmt.kind() == StmtKind::Let) analyzer_.enter(stmt);
    }
    return out;
  }

 private:
  bool is_copy_nest(const Stmt& nest) {
    constexpr int64_t kFewestVectors = 8;
    BufferSet tiles;
    int64_t vectors = 0;
    std::vector<const For*> loops;
    const std::function<bool(const Stmt&)> copies = [&](const Stmt& stmt) {
      if (const auto* loop = stmt.as<For>()) {
        if (loop->extent.as_int().value_or(0) < 1) return false;
        const Analyzer::Scope scope(analyzer_);
        analyzer_.enter(stmt);
        loops.push_back(loop);
        const bool all = std::ranges::all_of(loop->body, copies);
        loops.pop_back();
        return all;
      }
      const auto* store = stmt.as<Store>();
      if (store == nullptr) return stmt.kind() == StmtKind::Let;
      const Buffer& tile = store->target->buffer;
      if (tile->scope != Scope::Shared || !as_masked_load(store->value) ||
          loops.back()->kind != LoopKind::Vectorized || !tiles.insert(storage_of(tile)).second) {
        return false;
      }
      int64_t count = 1;
      for (const For* loop : loops) count *= loop == loops.back() ? 1 : *loop->extent.as_int();
      vectors += count;
      // Two copies to one place could land in either order.
      return std::ranges::all_of(loops, [&](const For* loop) {
        return digits_in_index(store->target, loop->variable, *loop->extent.as_int(), {}, analyzer_)
            .has_value();
      });
    };
    return copies(nest) && vectors >= kFewestVectors &&
           !Effects{effects_of(nest).reads}.touches(Scope::Shared);
  }

  Lowering& state_;
  Analyzer analyzer_;
};

}  // namespace

Stmt widen_loop(Lowering& state, const Stmt& stmt, Analyzer& analyzer) {
  const auto* loop = stmt.as<For>();
  if (loop == nullptr || loop->kind == LoopKind::Rolled || !is_independent(*loop)) return stmt;
  if (loop->kind == LoopKind::Vectorized) return widened(state, stmt, analyzer, false);
  if (*loop->extent.as_int() % 2 != 0 || !effects_of(stmt).touches(Scope::Shared)) return stmt;
  Stmt wide = widened(state, stmt, analyzer, false);
  const auto moves = [](const Stmt& each) { return each.kind() == StmtKind::Issue; };
  return contains({wide}, moves) ? wide : stmt;
}

Block widen_inner_loops(Lowering& state, const Block& block, Analyzer& analyzer) {
  if (!contains(block, [](const Stmt& stmt) { return stmt.kind() == StmtKind::For; })) return block;
  return rewrite_in_context(block, analyzer, [&](const Stmt& stmt, Block& out) {
    out.push_back(widen_loop(state, stmt, analyzer));
  });
}

void copy_nests_asynchronously(Lowering& state) {
  // The wait would also drain the loads that are meant to stay in flight.
  if (!state.machine.offers(Meaning::AsyncCopy) || contains(state.kernel.body, is_async_load))
    return;
  const Block body = state.kernel.body;
  state.kernel.body = NestCopier(state).convert(body);
}

}  // namespace smalti::cuda
