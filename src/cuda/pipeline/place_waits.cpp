// Waits for each wgmma product as late as it can: before the first statement that touches its
// registers, or a barrier behind which its shared operands may change. A ring's stage is handed
// back at the wait for the last product that reads it. A loop of nothing but products keeps one
// iteration's in flight while it issues the next.
//
//   for k: acquire; gemm; release   ->   for k: acquire; gemm; wait(1); release the stage before
//                                        wait(0); release
#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "cuda/passes.h"
#include "cuda/pipeline/rings.h"
#include "cuda/tiles/matrix_registers.h"
#include "ir/walk.h"
#include "passes/access.h"

namespace smalti::cuda {
namespace {

struct InFlight {
  Stmt product;
  Effects effects;
  std::vector<const Ring*> releases;
  Expr has_run = bool_constant(true);
};

using Queue = std::deque<InFlight>;

class WaitPlacer {
 public:
  explicit WaitPlacer(Lowering& state) : state_(state) {
    visit(state.kernel.body, [&](const Stmt& stmt) {
      const auto* copy = stmt.as<Copy>();
      if (stmt.kind() == StmtKind::Parallel || stmt.kind() == StmtKind::Store ||
          (copy != nullptr && !copy->barrier.defined())) {
        rewritten_.merge(effects_of(stmt).writes);
      }
      if (as_async_gemm(stmt) == nullptr) {
        read_by_threads_.merge(own_effects(stmt).reads);
      }
    });
    refills_by_hand_ = !state.has_producer && contains(state.kernel.body, [&](const Stmt& stmt) {
      return is_read_refill(stmt);
    });
  }

  Block place(const Block& block) {
    Block out;
    Queue queue;
    for (const Stmt& stmt : with_shared_fences(block)) add(stmt, queue, out);
    drain(queue, queue.size(), out);
    return out;
  }

 private:
  static bool is_fence(const Stmt& stmt) { return as_issue(stmt, Meaning::ProxyFence) != nullptr; }

  /// An mbarrier alone does not keep TMA from overtaking a thread's own reads of a stage.
  bool needs_fence(const Ring& ring) const {
    return std::ranges::any_of(ring.tiles,
                               [&](const Buffer& tile) { return read_by_threads_.contains(tile); });
  }

  /// A fence takes hundreds of cycles, so a stage that needs one is kept until the block's next,
  /// unless the threads might wait for the producer meanwhile.
  Block with_shared_fences(Block block) const {
    const auto ends_search = [&](const Stmt& stmt) {
      const bool waits = contains({stmt}, [](const Stmt& inner) {
        return as_issue(inner, Meaning::MbarrierWait) != nullptr;
      });
      return is_fence(stmt) || waits || leaves_early({stmt});
    };
    for (auto stmt = block.end(); stmt != block.begin();) {
      const Ring* ring = released_ring(state_, *--stmt);
      if (ring == nullptr || ring->stages < 2 || !needs_fence(*ring)) continue;
      const auto next = std::find_if(stmt, block.end(), ends_search);
      if (next != block.end() && is_fence(*next)) std::rotate(stmt, stmt + 1, next + 1);
    }
    return block;
  }

  /// Waits for the oldest `count` products.
  void drain(Queue& queue, size_t count, Block& out) const {
    if (count == 0) return;
    const SourceLocation at = queue[count - 1].product.location();
    out.push_back(issue(at, "wgmma.wait", {static_cast<int>(queue.size() - count)}));
    for (; count > 0; --count, queue.pop_front()) {
      const InFlight& done = queue.front();
      append(out, pin_registers(state_, done.product.as<Gemm>()->c.buffer(), at));
      for (const Ring* ring : done.releases)
        append(out, release_stage(state_, *ring, done.has_run, at));
    }
  }

  void drain_through(Queue& queue, const std::function<bool(const InFlight&)>& blocks,
                     Block& out) const {
    drain(queue, queue.rend() - std::find_if(queue.rbegin(), queue.rend(), blocks), out);
  }

  static bool chains(const Gemm& first, const Gemm& second) {
    return first.c.buffer() == second.c.buffer() &&
           first.instruction->space == second.instruction->space;
  }

  /// Whether a product reads shared memory that a barrier lets other threads change.
  bool reads_loose_tile(const InFlight& product) const {
    return std::any_of(
        product.effects.reads.begin(), product.effects.reads.end(), [&](const Buffer& tile) {
          const auto holds = [&](const Ring& ring) { return ring.tiles.contains(tile); };
          return tile->scope == Scope::Shared &&
                 (rewritten_.contains(tile) || !state_.persistent ||
                  std::none_of(state_.rings.begin(), state_.rings.end(), holds));
        });
  }

  bool needs_own_waits(const Stmt& stmt) const {
    return contains({stmt}, [&](const Stmt& inner) {
      return as_async_gemm(inner) != nullptr || inner.kind() == StmtKind::Barrier ||
             is_signal(inner) || inner.kind() == StmtKind::Threads;
    });
  }

  static bool is_signal(const Stmt& stmt) {
    const auto* op = stmt.as<Issue>();
    return op != nullptr && op->instruction->meaning >= Meaning::MbarrierInit;
  }

  /// Whether TMA loads a tile that threads read.
  bool is_read_refill(const Stmt& stmt) const {
    const auto* copy = stmt.as<Copy>();
    return copy != nullptr && copy->barrier.defined() &&
           read_by_threads_.contains(storage_of(copy->destination.buffer()));
  }

  void add(const Stmt& stmt, Queue& queue, Block& out) {
    const Gemm* gemm = as_async_gemm(stmt);
    // The program may hand a tile back by an mbarrier, or refill it itself after a barrier.
    if (refills_by_hand_ &&
        (as_issue(stmt, Meaning::MbarrierArrive) != nullptr || is_read_refill(stmt))) {
      out.push_back(issue(stmt.location(), "fence.proxy"));
    }
    if (const Ring* released = released_ring(state_, stmt))
      return add_release(*released, stmt, queue, out);
    if (const Ring* acquired = acquired_ring(state_, stmt)) {
      int held = 0;
      for (const InFlight& each : queue)
        held += static_cast<int>(std::ranges::count(each.releases, acquired));
      drain_through(
          queue,
          [&](const InFlight& each) {
            return std::ranges::any_of(each.releases, [&](const Ring* ring) {
              return !ring->allows_late_release() || (ring == acquired && held > 1);
            });
          },
          out);
      return out.push_back(stmt);
    }
    if (stmt.kind() == StmtKind::Barrier) {
      drain_through(
          queue, [&](const InFlight& each) { return reads_loose_tile(each); }, out);
      return out.push_back(stmt);
    }
    if (gemm != nullptr ? gemm->self_timed : needs_own_waits(stmt) || leaves_early({stmt})) {
      drain(queue, queue.size(), out);
      return add_compound(stmt, queue, out);
    }
    const Effects effects = effects_of(stmt);
    drain_through(
        queue,
        [&](const InFlight& each) {
          return effects.conflicts_with(each.effects) &&
                 (gemm == nullptr || !chains(*each.product.as<Gemm>(), *gemm));
        },
        out);
    out.push_back(stmt);

    if (gemm != nullptr) queue.push_back({stmt, effects});
    if (as_issue(stmt, Meaning::MatrixWait) != nullptr) {
      for (const Buffer& sums : self_timed_)
        append(out, pin_registers(state_, sums, stmt.location()));
    }
  }

  void add_release(const Ring& ring, const Stmt& stmt, Queue& queue, Block& out) const {
    if (needs_fence(ring) && (out.empty() || !is_fence(out.back())))
      out.push_back(issue(stmt.location(), "fence.proxy"));
    const auto reader = std::find_if(queue.rbegin(), queue.rend(), [&](const InFlight& each) {
      return std::ranges::any_of(ring.tiles,
                                 [&](const Buffer& tile) { return each.effects.touches(tile); });
    });
    if (reader == queue.rend())
      return append(out, release_stage(state_, ring, bool_constant(true), stmt.location()));
    reader->releases.push_back(&ring);
  }

  bool only_multiplies(const For& loop) const {
    std::vector<const Stmt*> products;
    for (const Stmt& stmt : loop.body) {
      const Ring* ring = acquired_ring(state_, stmt);
      if (ring != nullptr && !ring->allows_late_release()) return false;
      if (const Gemm* gemm = as_async_gemm(stmt); gemm != nullptr && !gemm->self_timed) {
        if (gemm->a.scope() == Scope::Fragment || gemm->is_sparse()) return false;
        products.push_back(&stmt);
      } else if (ring == nullptr && released_ring(state_, stmt) == nullptr) {
        const Effects effects = effects_of(stmt);
        if (stmt.kind() > StmtKind::Store || effects.touches(Scope::Shared) ||
            effects.touches(Scope::Fragment))
          return false;
      }
    }
    for (const Stmt* a : products) {
      for (const Stmt* b : products) {
        if (effects_of(*a).conflicts_with(effects_of(*b)) &&
            !chains(*a->as<Gemm>(), *b->as<Gemm>()))
          return false;
      }
    }
    return loop.stages >= 2 && !products.empty();
  }

  void add_compound(const Stmt& stmt, Queue& queue, Block& out) {
    if (const Gemm* gemm = as_async_gemm(stmt)) self_timed_.insert(gemm->c.buffer());
    const auto* loop = stmt.as<For>();
    if (loop == nullptr || !only_multiplies(*loop)) {
      out.push_back(map_bodies(stmt, [&](const Block& body) { return place(body); }));
      if (stmt.kind() == StmtKind::Threads) self_timed_.clear();
      return;
    }
    add_streaming(stmt, queue, out);
  }

  void add_streaming(const Stmt& stmt, Queue& queue, Block& out) {
    const SourceLocation& at = stmt.location();
    For loop = *stmt.as<For>();
    if (loop.extent->reads_memory) {
      const Expr steps = variable("steps", loop.extent.type());
      out.emplace_back(at, Let{steps, std::exchange(loop.extent, steps)});
    }
    std::map<const Ring*, Expr> stages;
    for (const Stmt& each : std::exchange(loop.body, {})) {
      if (const Ring* ring = acquired_ring(state_, each)) stages[ring] = acquired_stage(each);
      add(each, queue, loop.body);
    }
    loop.body.push_back(issue(at, "wgmma.wait", {static_cast<int>(queue.size())}));
    for (InFlight& each : queue) {
      each.has_run = loop.extent > 0;
      for (const Ring* ring : each.releases)
        append(loop.body, release_stage(state_, *ring, loop.variable > 0, at, stages[ring]));
    }
    out.push_back(stmt.with(loop));
    // A later marker must not mistake this loop's products for its own reader.
    drain(queue, queue.size(), out);
  }

  Lowering& state_;
  BufferSet rewritten_;           ///< What threads write, as opposed to TMA.
  BufferSet read_by_threads_;     ///< As opposed to wgmma.
  BufferSet self_timed_;          ///< The accumulators that the program waits for itself.
  bool refills_by_hand_ = false;  ///< The program's own TMA loads may overtake its reads.
};

}  // namespace

void place_waits(Lowering& state) {
  state.kernel.body = WaitPlacer(state).place(state.kernel.body);
}

}  // namespace smalti::cuda
