// Makes the threads of a block behave as if they ran in step. A barrier goes before each statement
// that conflicts, in shared or global memory, with an access that other threads may have made since
// the last barrier, in this iteration of a loop or an earlier one. A write that TMA or wgmma may
// see is followed by a proxy fence.
//
// Tiles that TMA fills are ordered by their mbarriers instead, and so are the ranges of threads of
// a kernel that uses mbarriers or arrives at named barriers.
#include <algorithm>

#include "cuda/passes.h"
#include "cuda/pipeline/claims.h"
#include "cuda/tiles/shared_tiles.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/reach.h"
#include "passes/variance.h"

namespace smalti::cuda {
namespace {

struct Touch {
  Access block;               ///< What all the threads touch.
  std::optional<Access> own;  ///< What one thread touches, for a per-thread statement.
  bool by_range = false;      ///< Made inside a Threads statement that has ended.
  bool is_stored = false;     ///< Written by a Store that every thread of the range runs.
  bool carried = false;       ///< Made in an earlier iteration of the loop that is being closed.
  std::shared_ptr<Claim> claim;
};

using Touches = std::vector<Touch>;

class BarrierInserter {
 public:
  explicit BarrierInserter(Lowering& state)
      : state_(state),
        variance_(state.kernel),
        claims_(state, variance_),
        analyzer_(state.function, state.kernel),
        written_(written_tensors(state.function, state.kernel)),
        others_(variance_.variables()) {
    others_.erase(state.kernel.thread);
    visit(state.kernel.body, [&](const Stmt& stmt) {
      const auto* copy = stmt.as<Copy>();
      if (is_async_load(stmt)) in_flight_.merge(effects_of(stmt).writes);
      if (copy != nullptr && copy->barrier.defined()) by_proxy_.insert(copy->destination.buffer());
      if (const Gemm* gemm = as_async_gemm(stmt))
        by_proxy_.insert({gemm->a.buffer(), gemm->b.buffer()});
      if (as_issue(stmt, Meaning::MbarrierWait) != nullptr) self_ordered_ = true;
      if (as_issue(stmt, Meaning::BarrierArrive) && !state.has_producer) self_ordered_ = true;
    });
  }

  /// `closing` is true on the second walk of a body, which only looks at what is pending.
  Block insert(const Block& block, Touches& pending, bool closing) {
    const Analyzer::Scope scope(analyzer_);
    Block out;
    for (const Stmt& stmt : block) {
      if (closing && pending.empty()) {
        out.push_back(stmt);
        continue;
      }
      add(stmt, pending, closing, out);
      if (stmt.kind() == StmtKind::Let) analyzer_.enter(stmt);
    }
    return out;
  }

  Block fence(const Block& block) const {
    Block out;
    for (const Stmt& stmt : block) {
      if (stmt.kind() != StmtKind::Parallel && contains({stmt}, is_ordering) &&
          !is_ordering(stmt)) {
        out.push_back(map_bodies(stmt, [&](const Block& body) { return fence(body); }));
        continue;
      }
      out.push_back(stmt);
      const BufferSet written = as_issue(stmt, Meaning::AsyncWait) != nullptr ? in_flight_
                                : stmt.kind() == StmtKind::Copy || is_async_load(stmt)
                                    ? BufferSet{}
                                    : effects_of(stmt).writes;
      if (std::any_of(written.begin(), written.end(), [&](const Buffer& buffer) {
            return buffer->scope == Scope::Shared && by_proxy_.contains(buffer);
          })) {
        out.push_back(issue(stmt.location(), "fence.proxy"));
      }
    }
    return out;
  }

  bool needs_fences() const { return !by_proxy_.empty(); }

  /// Reports whether a persistent block's next turn must wait for this one.
  bool repeats_safely(const Block& body, Touches pending) {
    std::erase_if(pending,
                  [](const Touch& touch) { return touch.block.buffer->scope == Scope::Global; });
    for (Touch& touch : pending) {
      touch.own.reset();
      touch.claim.reset();
      touch.block.base.assign(touch.block.base.size(), 0);
      touch.block.extents = touch.block.buffer->shape;
    }
    return !needs_barrier(body, pending);
  }

 private:
  static bool is_ordering(const Stmt& stmt) {
    return stmt.kind() == StmtKind::Barrier || stmt.kind() == StmtKind::Issue ||
           stmt.kind() == StmtKind::Copy || stmt.kind() == StmtKind::Gemm || is_async_load(stmt);
  }

  bool matters(const Buffer& buffer) const {
    return written_.contains(storage_of(buffer)) ||
           (buffer->scope == Scope::Shared && buffer->arrivals.empty());
  }

  Touches touches_of(const Stmt& stmt) {
    Touches touches;
    const Effects effects = effects_of(stmt);
    const auto counts = [&](const Buffer& buffer) { return matters(buffer); };
    if (std::none_of(effects.reads.begin(), effects.reads.end(), counts) &&
        std::none_of(effects.writes.begin(), effects.writes.end(), counts)) {
      return touches;
    }
    const std::vector<Access> all = accesses_of(stmt, analyzer_, variance_.variables());
    std::vector<Access> own;
    if (!contains({stmt}, is_collective)) own = accesses_of(stmt, analyzer_, others_);
    const std::vector<std::shared_ptr<Claim>> claims = claims_.of(stmt, range_);
    for (size_t i = 0; i < all.size(); ++i) {
      if (!matters(all[i].buffer)) continue;
      touches.push_back({.block = all[i],
                         .own = own.empty() ? std::nullopt : std::optional(own[i]),
                         .claim = claims[i]});
    }
    return touches;
  }

  bool share_bytes(const Buffer& a, const Buffer& b) const {
    if (a->scope != b->scope) return false;
    if (a->scope == Scope::Global) {
      return state_.function.may_alias.contains(a) && state_.function.may_alias.contains(b);
    }
    const BufferMap<int64_t>& offsets = state_.kernel.launch.shared_offsets;
    return offsets.at(a) < offsets.at(b) + shared_bytes(state_, b) &&
           offsets.at(b) < offsets.at(a) + shared_bytes(state_, a);
  }

  /// Whether the program itself knows of the buffer, and so can order the accesses to it.
  bool is_declared(const Buffer& buffer) const {
    return buffer->scope == Scope::Global ||
           std::ranges::any_of(state_.function.kernels, [&](const Kernel& original) {
             return std::ranges::count(original.buffers, buffer) != 0;
           });
  }

  /// Whether each thread reads the element that it has just stored. Any other that stored there
  /// stored the same, in a program that orders its own threads.
  bool reads_back(const Touch& before, const Touch& now) const {
    const auto is_one = [](const Expr& extent) { return extent.is_int(1); };
    return self_ordered_ && before.is_stored && before.own && !before.carried &&
           !now.block.writes && now.own && before.own->buffer == now.own->buffer &&
           std::ranges::all_of(before.own->extents, is_one) &&
           std::ranges::all_of(now.own->extents, is_one) &&
           std::ranges::equal(before.own->base, now.own->base, same);
  }

  bool conflict(const Touch& before, const Touch& now) {
    const Access& a = before.block;
    const Access& b = now.block;
    if ((!a.writes && !b.writes) || (a.atomic && b.atomic && a.operation == b.operation))
      return false;
    if (storage_of(a.buffer) != storage_of(b.buffer))
      return share_bytes(storage_of(a.buffer), storage_of(b.buffer));
    if (!is_automatic_ && is_declared(storage_of(a.buffer))) return false;
    if (reads_back(before, now)) return false;
    ExprSet changing = before.carried ? inner_ : ExprSet{};
    const bool apart = before.carried ? iterations_are_disjoint(a, b, counter_, changing, analyzer_)
                                      : !may_overlap(a, b, analyzer_);
    if (apart || (before.claim && now.claim && claims_.are_private(*before.claim, *now.claim)))
      return false;
    if (!before.own || !now.own) return true;
    if (before.carried) changing.insert(counter_);
    return !iterations_are_disjoint(*before.own, *now.own, state_.kernel.thread, changing,
                                    analyzer_);
  }

  bool conflicts(const Touches& pending, const Touches& touches) {
    return std::any_of(pending.begin(), pending.end(), [&](const Touch& before) {
      return std::any_of(touches.begin(), touches.end(),
                         [&](const Touch& now) { return conflict(before, now); });
    });
  }

  bool needs_barrier(const Block& block, Touches pending) {
    const int before = inserted_;
    insert(block, pending, true);
    return std::exchange(inserted_, before) != before;
  }

  void barrier(const Stmt& stmt, Touches& pending, Block& out) {
    out.push_back(stmt.with(Barrier{}));
    pending.clear();
    ++inserted_;
  }

  bool gathers_range(const Stmt& stmt) const {
    if (const auto* sync = stmt.as<Barrier>()) return !sync->warp_only;
    const Issue* named = as_issue(stmt, Meaning::BarrierSync);
    return named != nullptr && named->operands[0].as_int() &&
           named->operands[1].is_int(range_.count);
  }

  void add(const Stmt& stmt, Touches& pending, bool closing, Block& out) {
    const StmtKind kind = stmt.kind();
    if (gathers_range(stmt)) {
      pending.clear();
      out.push_back(stmt);
    } else if (kind == StmtKind::Threads || is_role(stmt)) {
      add_range(stmt, pending, closing, out);
    } else if (kind == StmtKind::If && !variance_.diverges(stmt)) {
      Touches joined;
      out.push_back(map_bodies_in_context(stmt, analyzer_, [&](const Block& body) {
        Touches inside = pending;
        Block result = insert(body, inside, closing);
        merge(joined, inside);
        return result;
      }));
      pending = joined;
    } else if ((kind == StmtKind::For || kind == StmtKind::While) && !variance_.diverges(stmt) &&
               !is_private(stmt)) {
      add_loop(stmt, pending, closing, out);
    } else {
      add_unit(stmt, pending, closing, out);
    }
  }

  static void merge(Touches& into, const Touches& more) {
    const size_t old = into.size();
    for (const Touch& touch : more) {
      // Both arms of a branch pass on what was pending before it.
      const auto repeats = [&](const Touch& other) {
        return other.block.predicate.get() == touch.block.predicate.get() &&
               other.block.buffer == touch.block.buffer &&
               other.block.writes == touch.block.writes &&
               other.block.atomic == touch.block.atomic &&
               other.block.operation == touch.block.operation && other.carried == touch.carried &&
               other.is_stored == touch.is_stored && other.claim == touch.claim &&
               other.own.has_value() == touch.own.has_value() &&
               std::ranges::equal(other.block.base, touch.block.base, same) &&
               std::ranges::equal(other.block.extents, touch.block.extents, same) &&
               (!touch.own || std::ranges::equal(other.own->base, touch.own->base, same));
      };
      if (std::none_of(into.begin(), into.begin() + static_cast<ptrdiff_t>(old), repeats))
        into.push_back(touch);
    }
  }

  /// Whether a branch of some threads waits on mbarriers, and so runs beside the other ranges.
  bool is_role(const Stmt& stmt) const {
    return stmt.kind() == StmtKind::If && variance_.diverges(stmt) &&
           contains({stmt}, [](const Stmt& inner) {
             return as_issue(inner, Meaning::MbarrierWait) != nullptr;
           });
  }

  /// Whether a loop is per-thread code in which no thread meets another's elements.
  bool is_private(const Stmt& stmt) {
    if (contains({stmt}, [](const Stmt& s) { return is_collective(s) || is_ordering(s); }))
      return false;
    const Touches touches = touches_of(stmt);
    return !conflicts(touches, touches) || is_one_store(stmt);
  }

  /// Whether a loop's steps store to different elements, and so need no more order than one store.
  bool is_one_store(const Stmt& stmt) {
    const auto counts = [&](const Buffer& buffer) { return matters(buffer); };
    const std::vector<Reach> reaches = reaches_of({stmt}, analyzer_, counts);
    if (reaches.size() != 1 || reaches[0].is_in_while || !reaches[0].stmt.as<Store>()) return false;
    ExprSet moving = variance_.variables();
    moving.merge(variables_defined_in({stmt}));
    return meet_only_within(reaches[0], reaches[0], reaches[0].counters, moving);
  }

  /// Without automatic barriers, a store still waits for the tile operation that filled its tile,
  /// since the program cannot know which threads take which elements of the two.
  bool stores_fresh_tile(const Stmt& stmt, const Touches& pending) const {
    if (is_automatic_ || !is_collective(stmt)) return false;
    const Effects effects = effects_of(stmt);
    const auto is_tensor = [](const Buffer& buffer) { return buffer->scope == Scope::Global; };
    return std::ranges::any_of(effects.writes, is_tensor) &&
           std::ranges::any_of(pending, [&](const Touch& touch) {
             const Buffer& tile = storage_of(touch.block.buffer);
             return touch.block.writes && !touch.own && !touch.by_range && !is_tensor(tile) &&
                    effects.reads.contains(tile);
           });
  }

  void add_unit(const Stmt& stmt, Touches& pending, bool closing, Block& out) {
    const auto* copy = stmt.as<Copy>();
    Touches touches = copy != nullptr && copy->barrier.defined() ? Touches{} : touches_of(stmt);
    const auto* store = stmt.as<Store>();
    if (store != nullptr && !closing && !touches.empty() && touches.back().block.writes &&
        conflicts({touches.begin(), touches.end() - 1}, {touches.back()}) &&
        store->value->reads_memory) {
      // Every thread must read before any writes.
      const Expr value = variable("value", store->value.type());
      add_unit(stmt.with(Let{value, store->value}), pending, closing, out);
      return add_unit(stmt.with(Store{store->target, value}), pending, closing, out);
    }
    if (conflicts(pending, touches) || stores_fresh_tile(stmt, pending))
      barrier(stmt, pending, out);
    out.push_back(stmt);
    if (closing) return;
    for (Touch& touch : touches) touch.is_stored = store != nullptr && touch.block.writes;
    // What cp.async writes arrives at the wait.
    if (is_async_load(stmt))
      std::erase_if(touches, [](const Touch& touch) { return touch.block.writes; });
    if (as_issue(stmt, Meaning::AsyncWait) != nullptr) {
      for (const Buffer& tile : in_flight_) {
        if (!state_.kernel.launch.shared_offsets.contains(tile)) continue;
        append_touches(
            touches, touches_of(stmt.with(Fill{Region::whole(tile), int_constant(tile->type, 0)})));
      }
    }
    append_touches(pending, touches);
  }

  static void append_touches(Touches& into, const Touches& more) {
    into.insert(into.end(), more.begin(), more.end());
  }

  void add_loop(const Stmt& stmt, Touches& pending, bool closing, Block& out) {
    Touches left;
    bool blocks_pending = false;
    const Stmt loop = map_bodies_in_context(stmt, analyzer_, [&](const Block& original) {
      Block body = closing ? original : close(stmt, insert(original, left, false), left);
      blocks_pending = needs_barrier(body, pending);
      return body;
    });
    if (blocks_pending) barrier(stmt, pending, out);
    out.push_back(loop);
    append_touches(pending, left);
  }

  /// Adds the barriers that one iteration needs against those before it.
  Block close(const Stmt& stmt, const Block& body, Touches& left) {
    if (leaves_early(body)) {
      for (const Stmt& each : body) append_touches(left, touches_of(each));
    }
    Touches carried = left;
    for (Touch& touch : carried) touch.carried = true;
    const auto* loop = stmt.as<For>();
    counter_ = loop != nullptr ? loop->variable : variable("turn");
    inner_ = variables_defined_in(body);
    return insert(body, carried, true);
  }

  void add_range(const Stmt& stmt, Touches& pending, bool closing, Block& out) {
    Touches touches = touches_of(stmt);
    Touches rivals = pending;
    if (self_ordered_) std::erase_if(rivals, [](const Touch& touch) { return touch.by_range; });
    // Once one role waits for another, no barrier can come between them; so the first takes it.
    const bool opens_roles = self_ordered_ && !pending.empty() && rivals.size() == pending.size();
    if (opens_roles || conflicts(rivals, touches)) barrier(stmt, pending, out);
    if (closing) return out.push_back(stmt);
    out.push_back(map_bodies_in_context(stmt, analyzer_, [&](const Block& original) {
      if (stmt.kind() != StmtKind::Threads) return original;
      Touches inside;
      const ThreadRange outer = std::exchange(range_, stmt.as<Threads>()->range);
      Block body = insert(original, inside, false);
      range_ = outer;
      if (state_.persistent && !repeats_safely(body, inside)) body.push_back(stmt.with(Barrier{}));
      return body;
    }));
    for (Touch& touch : touches) touch.by_range = true;
    append_touches(pending, touches);
  }

  Lowering& state_;
  Variance variance_;
  Claims claims_;
  Analyzer analyzer_;
  BufferSet written_;
  ExprSet others_;       ///< The varying variables but the thread index.
  BufferSet in_flight_;  ///< The tiles that cp.async writes.
  BufferSet by_proxy_;   ///< The tiles that TMA or wgmma touches.
  bool self_ordered_ = false;
  /// A program's own barriers were placed for its own number of threads.
  bool is_automatic_ = state_.options.automatic_barriers ||
                       std::ranges::none_of(state_.function.kernels, [&](const Kernel& written) {
                         return written.origin == state_.kernel.origin &&
                                written.threads == state_.consumer_threads();
                       });
  ThreadRange range_{0, state_.kernel.threads};  ///< Of the innermost Threads statement.
  int inserted_ = 0;
  // The loop that is being closed.
  Expr counter_;
  ExprSet inner_;
};

}  // namespace

void insert_barriers(Lowering& state) {
  BarrierInserter inserter(state);
  Touches pending;

  state.kernel.body = inserter.insert(state.kernel.body, pending, false);
  if (inserter.needs_fences()) state.kernel.body = inserter.fence(state.kernel.body);
}

}  // namespace smalti::cuda
