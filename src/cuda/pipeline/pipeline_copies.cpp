// Overlaps the loads of a pipelined loop with its work, by cp.async into a buffer for each stage.
//
//   for k in n:                   for s in stages - 1: copy(A[s], a[s]); commit
//     copy(A[k], a)         ->    for k in n:
//     gemm(a)                       wait(stages - 2); barrier
//                                   copy(A[k + stages - 1], a[...]); commit
//                                   gemm(a[k % stages])
//
// Without cp.async, the next iteration's tiles wait in registers, and each tile keeps one buffer:
//
//   copy(A[0], held);  for k in n: barrier; copy(held, a); copy(A[k + 1], held); barrier; gemm(a)
//
// A load stays where it is if an earlier iteration could change what it reads, or if what its tile
// held before it can still be seen. A tile has no more buffers than the loop has steps.
#include <fmt/format.h>

#include <algorithm>

#include "cuda/passes.h"
#include "cuda/pipeline/tile_loads.h"
#include "cuda/tiles/shared_tiles.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/liveness.h"

namespace smalti::cuda {
namespace {

/// Whether a fragment can stand for what the load fills: each point of a gather sets its own
/// element.
bool suits_fragment(const Stmt& load) {
  const auto* gather = load.as<Parallel>();
  if (gather == nullptr) return load.kind() == StmtKind::Copy;
  const Expr& target = gather->body.back().as<Store>()->target;
  return !gather->layout && std::ranges::equal(target->args, gather->variables, same);
}

/// How many bytes of tiles the threads' registers can hold, beside the loop's own fragments.
int64_t register_room(const Lowering& state, const Stmt& loop, int threads) {
  constexpr int64_t kMostHeld = 64;
  constexpr int64_t kMostRegisters = 255;
  const int64_t file = state.machine.memory("registers").bytes;
  Effects effects = effects_of(loop);
  effects.reads.merge(effects.writes);
  int64_t free = std::min(kMostRegisters, file / 4 / state.kernel.threads) - kWorkingRegisters;
  for (const Buffer& buffer : effects.reads) {
    if (buffer->scope != Scope::Fragment) continue;
    free -= state.has_layout(buffer)
                ? registers_for(state.layout(buffer), buffer->type)
                : ceil_div(product(static_shape(buffer)) * buffer->type.bits, 32L * threads);
  }
  return std::min(free, kMostHeld) * 4 * threads;
}

class Pipeliner {
 public:
  /// `loop` is `stmt`, with the loops inside it already pipelined. It has at most `trips` steps.
  Pipeliner(Lowering& state, const BufferSet& exposed, const Stmt& stmt, const For& loop,
            int threads, int64_t trips)
      : state_(state),
        exposed_(exposed),
        stmt_(stmt),
        loop_(loop),
        written_(effects_of(stmt).writes),
        inner_(variables_defined_in(loop_.body)),
        buffers_(static_cast<int>(std::clamp<int64_t>(trips, 1, loop.stages))),
        by_registers_(!state.machine.offers(Meaning::AsyncCopy)),
        room_(by_registers_ ? register_room(state, stmt, threads) : 0) {
    const auto aliases = [&](const Buffer& buffer) {
      return state.function.may_alias.contains(buffer);
    };
    if (std::any_of(written_.begin(), written_.end(), aliases)) {
      written_.insert(state.function.may_alias.begin(), state.function.may_alias.end());
    }
  }

  void run(Block& out) {
    const Block& body = loop_.body;
    const Block rest =
        buffers_ < 2 || leaves_early(body) ? body : take_loads(body, bool_constant(true));
    if (loads_.empty()) return out.push_back(stmt_.with(loop_));
    if (by_registers_) return run_by_registers(rest, out);
    const SourceLocation& at = stmt_.location();
    const int ahead = loop_.stages - 1;
    const auto prefetch = [&](const Expr& iteration) -> Block {
      return {loads_of(iteration), issue(at, "cp.async.commit")};
    };
    const Expr first = variable("first");
    out.push_back(stmt_.with(For{first, ahead, prefetch(first), LoopKind::Rolled}));
    // Without a product, a step is too short to cover a load, so one more must be in flight.
    const bool loads_first =
        !contains(rest, [](const Stmt& each) { return each.kind() == StmtKind::Gemm; });
    Block steady;
    if (loads_first) {
      steady.push_back(stmt_.with(Barrier{}));
      append(steady, prefetch(loop_.variable + ahead));
    }
    append(steady,
           {issue(at, "cp.async.wait", {loads_first ? ahead : ahead - 1}), stmt_.with(Barrier{})});
    if (!loads_first) append(steady, prefetch(loop_.variable + ahead));
    append(steady, staged(rest));
    out.push_back(
        stmt_.with(For{loop_.variable, loop_.extent, steady, LoopKind::Rolled, loop_.stages}));
  }

 private:
  Stmt loads_of(const Expr& iteration) const {
    const Block loads = duplicate(substitute(loads_, {{loop_.variable, iteration}}));
    return stmt_.with(If{iteration < loop_.extent, loads});
  }

  void run_by_registers(const Block& rest, Block& out) const {
    out.push_back(loads_of(int_constant(loop_.variable.type(), 0)));
    Block steady{stmt_.with(Barrier{})};
    append(steady, stores_);
    append(steady, {loads_of(loop_.variable + 1), stmt_.with(Barrier{})});
    append(steady, rest);
    out.push_back(
        stmt_.with(For{loop_.variable, loop_.extent, steady, LoopKind::Rolled, loop_.stages}));
  }

  static int64_t bytes_of(const Buffer& tile) {
    return product(static_shape(tile)) * tile->type.bytes();
  }

  Block staged(Block block) const {
    for (const auto& [tile, stages] : stages_) {
      block = replace_buffer(block, tile, stages, {loop_.variable % buffers_});
    }
    return block;
  }

  bool may_change(const Buffer& buffer) const {
    return written_.contains(storage_of(buffer)) || buffer->scope == Scope::Fragment;
  }

  /// Whether an expression has the same value now as it will have in its own iteration.
  bool is_known_ahead(const Expr& expr) const {
    return !uses_any(expr, inner_) && !contains(expr, [&](const Expr& node) {
      return node.op() == Op::Load && may_change(node->buffer);
    });
  }

  Block take_loads(const Block& block, const Expr& condition) {
    Block rest;
    for (size_t i = 0; i < block.size(); ++i) {
      const Stmt& stmt = block[i];
      const Stmt resolved = map_exprs(stmt, [&](const Expr& e) { return substitute(e, values_); });
      const auto* let = resolved.as<Let>();
      const auto* branch = resolved.as<If>();
      if (let != nullptr && is_known_ahead(let->value) && let->value->size < 256) {
        values_[let->variable] = let->value;
      } else if (branch != nullptr && !loaded_tile(stmt) && is_known_ahead(branch->condition)) {
        rest.push_back(stmt.with(If{
            stmt.as<If>()->condition, take_loads(branch->then_body, condition && branch->condition),
            take_loads(branch->else_body, condition && !branch->condition)}));
        continue;
      } else if (const Block loads = prefetchable(block, i); !loads.empty()) {
        add_loads(loads, condition);
        i += loads.size() - 1;
        continue;
      }
      rest.push_back(stmt);
    }
    return rest;
  }

  /// The statements from `position` on that fill one tile and can run ahead.
  Block prefetchable(const Block& block, size_t position) const {
    const Stmt& first = block[position];
    const Buffer tile = loaded_tile(first);
    if (!tile) return {};
    const auto from = block.begin() + static_cast<ptrdiff_t>(position);
    const size_t count = first.kind() == StmtKind::Copy ? filling_copies({from, block.end()})
                                                        : (overwrites(first, tile) ? 1 : 0);
    const Block loads = substitute({from, from + static_cast<ptrdiff_t>(count)}, values_);
    const ExprSet own = variables_defined_in(loads);
    bool is_known =
        std::ranges::all_of(loads, [&](const Stmt& load) { return loaded_tile(load) == tile; });
    visit_exprs(loads, [&](const Expr& node) {
      const bool is_source = node->buffer && node->buffer != tile;
      is_known = is_known && (!inner_.contains(node) || own.contains(node)) &&
                 !(is_source && may_change(node->buffer));
    });
    const auto mentions = [&](const Block& within) {
      int total = 0;
      visit_exprs(within, [&](const Expr& node) { total += node->buffer == tile ? 1 : 0; });
      return total;
    };
    const char* obstacle = nullptr;
    if (count == 0 || exposed_.contains(storage_of(tile))) {
      obstacle = "it fills only a part or a view of the tile";
    } else if (!is_known) {
      obstacle = "an earlier iteration may change what it reads";
    } else if (stages_.contains(tile) || mentions({from, block.end()}) != mentions(loop_.body) ||
               is_live_after(state_.kernel.body, stmt_, tile)) {
      obstacle = "the tile is also used before it or after the loop";
    } else if (by_registers_ && !suits_fragment(first)) {
      obstacle = "the target has no cp.async, and the loop fills the tile in an order of its own";
    } else if (by_registers_ && bytes_of(tile) > room_) {
      obstacle = "the target has no cp.async, and its registers have no room for the tile";
    }
    if (obstacle == nullptr) return loads;
    state_.note(first.location(), fmt::format("this load is not pipelined: {}", obstacle));
    return {};
  }

  /// The load into a new fragment, and the copy from there to the tile.
  std::pair<Stmt, Stmt> through_registers(const Stmt& load, const Buffer& tile) const {
    const auto* copy = load.as<Copy>();
    const Region part = copy != nullptr ? copy->destination : Region::whole(tile);
    const Region held = Region::whole(state_.kernel.allocate(
        tile->name, tile->type, Scope::Fragment, part.extents, load.location()));
    return {copy != nullptr ? load.with(Copy{copy->source, held})
                            : replace_buffer({load}, tile, held.buffer(), {})[0],
            load.with(Copy{held, part})};
  }

  void add_loads(const Block& loads, const Expr& condition) {
    const Buffer tile = *effects_of(loads).writes.begin();
    const auto guarded = [&](const Block& block) {
      return condition.is_int(1) ? block : Block{loads[0].with(If{condition, block})};
    };
    if (by_registers_) {
      stages_[tile] = tile;
      room_ -= bytes_of(tile);
      for (const Stmt& load : loads) {
        const auto [fetch, store] = through_registers(load, tile);
        append(loads_, guarded({fetch}));
        append(stores_, guarded({store}));
      }
      return state_.note(
          loads[0].location(),
          fmt::format("{} is loaded ahead into registers, as the target has no cp.async",
                      tile->name));
    }
    stages_[tile] = state_.allocate_stages(tile, buffers_);
    append(loads_, guarded(staged(as_async(loads))));
    state_.note(loads[0].location(),
                fmt::format("{} is loaded ahead, in {} stages", tile->name, buffers_));
  }

  Lowering& state_;
  const BufferSet& exposed_;
  const Stmt& stmt_;
  const For& loop_;
  BufferSet written_;
  ExprSet inner_;
  int buffers_;  ///< For each tile.
  bool by_registers_;
  int64_t room_;  ///< The bytes of tiles that registers can still take.
  ExprMap<Expr> values_;
  BufferMap<Buffer> stages_;  ///< The buffers of each tile that is loaded ahead.
  Block loads_;
  Block stores_;  ///< From registers to the tiles.
};

Block pipeline(Lowering& state, const BufferSet& exposed, const Block& block, int threads) {
  Block out;
  for (const Stmt& stmt : block) {
    const auto* range = stmt.as<Threads>();
    const int count = range != nullptr ? range->range.count : threads;
    const Stmt inside =
        map_bodies(stmt, [&](const Block& body) { return pipeline(state, exposed, body, count); });
    const auto* loop = inside.as<For>();
    if (loop == nullptr || loop->stages == 0) {
      out.push_back(inside);
    } else {
      Pipeliner(state, exposed, stmt, *loop, threads,
                Analyzer(state.function, state.kernel).bounds(loop->extent).high)
          .run(out);
    }
  }
  return out;
}

}  // namespace

void pipeline_copies(Lowering& state) {
  state.kernel.body =
      pipeline(state, exposed_tiles(state.kernel), state.kernel.body, state.kernel.threads);
}

}  // namespace smalti::cuda
