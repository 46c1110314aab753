// Gives every fragment a layout. Those that the program or a matrix instruction fixed spread
// through the loops and reductions that use them; where nothing is fixed, the largest loop chooses
// the layout that suits its memory accesses. Nothing here can fail: `bind_loops` inserts a
// conversion wherever two layouts disagree. Afterwards the only Copy statements left are
// asynchronous.
#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <tuple>

#include "cuda/passes.h"
#include "cuda/tiles/layouts_by_parts.h"
#include "cuda/tiles/placement.h"
#include "ir/walk.h"
#include "passes/tile_loops.h"

namespace smalti::cuda {
namespace {

/// A fragment that single threads index is copied to each of them only up to this size.
constexpr int64_t kLargestReplicated = 32;

class Inference {
 public:
  explicit Inference(Lowering& state) : state_(state), analyzer_(with_loop_bounds(state)) {}

  void add(const Stmt& stmt, const Site& site) {
    const int threads = site.range.count;
    if (const auto* loop = stmt.as<Parallel>()) {
      loops_.push_back({LoopPlacement(*loop, state_.kernel, threads, site.analyzer), loop->layout});
      for (const FragmentAccess& access : loops_.back().placement.accesses()) {
        note_use(access.fragment, threads, stmt);
        note_steps(access, {loop->variables.begin(), loop->variables.end()});
      }
      return;
    }
    if (const auto* reduce = stmt.as<Reduce>())
      reductions_.emplace(reduce->destination.buffer(), *reduce);
    for_each_expr(stmt, [&](const Expr& expr) {
      visit(expr, [&](const Expr& node) {
        if (!node->buffer || node->buffer->scope != Scope::Fragment) return;
        if (!is_collective(stmt)) indexed_by_threads_.insert(node->buffer);
        if (is_collective(stmt) || !threads_.contains(node->buffer))
          note_use(node->buffer, threads, stmt);
      });
    });
  }

  void run(bool parts_first) {
    std::stable_sort(loops_.begin(), loops_.end(), [](const Loop& a, const Loop& b) {
      const auto claim = [](const LoopPlacement& loop) {
        return std::tuple(product(loop.shape()), loop.touches_global(), loop.global_bits());
      };
      return claim(a.placement) > claim(b.placement);
    });
    if (parts_first) {
      std::ranges::stable_sort(loops_, std::greater{}, [](const Loop& loop) {
        const int64_t points = product(loop.placement.shape());
        int64_t largest = 0;
        for (const FragmentAccess& access : loop.placement.accesses())
          largest = std::max(largest, product(static_shape(access.fragment)));
        return largest > points ? largest : 0;
      });
    }
    for (Loop& loop : loops_) {
      if (loop.given) settle(loop, *loop.given);
    }
    spread();
    for (const Buffer& fragment : indexed_by_threads_) {
      const Shape shape = static_shape(fragment);
      if (is_open(fragment) && product(shape) <= kLargestReplicated) {
        assign(fragment, replicated_layout(shape, threads_.at(fragment)));
      }
    }
    do {
      spread();
    } while (choose_freely());
  }

 private:
  struct Loop {
    LoopPlacement placement;
    Handle<Layout> given;
    bool settled = false;
    size_t known = 0;  ///< How many of its accesses had layouts when it last looked.
  };

  void note_use(const Buffer& fragment, int threads, const Stmt& stmt) {
    threads_[fragment] = threads;
    if (!is_collective(stmt) || !state_.has_layout(fragment)) return;
    const int64_t stated = state_.layout(fragment).thread_count();
    if (stated == threads) return;
    throw CompileError(stmt.location(),
                       fmt::format("the layout of {} is for {} threads, and {} run this statement",
                                   fragment->name, stated, threads),
                       "Replicate the layout over the other threads, or leave it to be inferred.");
  }

  void note_steps(const FragmentAccess& access, const ExprSet& counters) {
    for (size_t axis = 0; axis < access.index.size(); ++axis) {
      if (!uses_any(access.index[axis], counters))
        stepped_axes_[static_shape(access.fragment)].insert(static_cast<int>(axis));
    }
  }

  /// Whether the fragment has no layout yet, and a loop may choose it.
  bool is_open(const Buffer& fragment) const {
    return !state_.has_layout(fragment) && !reductions_.contains(fragment);
  }

  void assign(const Buffer& fragment, const Layout& layout) {
    state_.kernel.layouts[fragment] = layout.handle();
  }

  void settle(Loop& loop, const Layout& layout) {
    loop.settled = true;
    for (const FragmentAccess& access : loop.placement.accesses()) {
      if (!is_open(access.fragment)) continue;
      if (const auto led = loop.placement.lead(access, layout, analyzer_))
        assign(access.fragment, *led);
    }
  }

  /// The layout that a fragment suggests for the loop; the one with most threads at work wins.
  std::optional<Layout> suggestion(const Loop& loop, bool must_be_complete) {
    std::optional<Layout> best;
    for (const FragmentAccess& access : loop.placement.accesses()) {
      if (!state_.has_layout(access.fragment)) continue;
      const Layout& layout = state_.layout(access.fragment);
      if (layout.thread_count() != loop.placement.threads()) continue;
      const auto guess = loop.placement.follow(access, layout);
      if (!guess || (must_be_complete && !guess->complete)) continue;
      if (best && best->slot_count() <= guess->layout.slot_count()) continue;
      if (loop.placement.is_resident(access, guess->layout, layout, analyzer_))
        best = guess->layout;
    }
    return best;
  }

  /// Follows the layouts that are known as far as they decide others.
  void spread() {
    for (size_t before = 0; before != state_.kernel.layouts.size();) {
      before = state_.kernel.layouts.size();
      for (const auto& [result, reduce] : reductions_) {
        const Buffer& source = reduce.source.buffer();
        if (state_.has_layout(source) && !state_.has_layout(result)) {
          assign(result, state_.layout(source).reduce(reduce.axis));
        }
      }
      for (Loop& loop : loops_) {
        if (loop.settled) continue;
        const auto& accesses = loop.placement.accesses();
        const auto known =
            static_cast<size_t>(std::count_if(accesses.begin(), accesses.end(), [&](const auto& a) {
              return state_.has_layout(a.fragment);
            }));
        loop.settled = known == accesses.size();
        if (loop.settled || std::exchange(loop.known, known) == known) continue;
        if (const auto layout = suggestion(loop, true)) settle(loop, *layout);
      }
    }
  }

  /// Decides one more loop or fragment. False if none is left.
  bool choose_freely() {
    for (Loop& loop : loops_) {
      const auto& accesses = loop.placement.accesses();
      const bool waits = std::any_of(accesses.begin(), accesses.end(), [&](const auto& access) {
        return !state_.has_layout(access.fragment) && !is_open(access.fragment);
      });
      if (loop.settled || waits) continue;
      const Layout coalesced = loop.placement.coalesced(stepped_axes_[loop.placement.shape()]);
      const auto suggested = suggestion(loop, false);
      settle(loop, suggested && suggested->slot_count() <= coalesced.slot_count() ? *suggested
                                                                                  : coalesced);
      return true;
    }
    for (const auto& [fragment, threads] : threads_) {
      if (!is_open(fragment)) continue;
      const Shape shape = static_shape(fragment);
      assign(fragment, coalesced_layout(shape, threads, fragment->rank() - 1, 4));
      return true;
    }
    return false;
  }

  Lowering& state_;
  Analyzer analyzer_;
  std::vector<Loop> loops_;
  BufferMap<Reduce> reductions_;  ///< By their results.
  BufferMap<int> threads_;
  BufferSet indexed_by_threads_;
  /// For the fragments of each shape, the axes that a loop takes one place of at a time.
  std::map<Shape, std::set<int>> stepped_axes_;
};

void infer(Lowering& state, bool parts_first) {
  Inference inference(state);
  state.rewrite([&](const Stmt& stmt, const Site& site, Block& out) {
    const auto* copy = stmt.as<Copy>();
    const bool is_async =
        copy != nullptr && (copy->path == CopyPath::Async || copy->barrier.defined());
    const bool is_loop = stmt.kind() == StmtKind::Fill || (copy != nullptr && !is_async);
    out.push_back(is_loop ? as_parallel_loop(stmt) : stmt);
    inference.add(out.back(), site);
  });
  inference.run(parts_first);
}

}  // namespace

void infer_layouts(Lowering& state) { infer(state, false); }

void infer_layouts_by_parts(Lowering& state) { infer(state, true); }

bool uses_fragments_by_parts(const Kernel& kernel) {
  return contains(kernel.body, [](const Stmt& stmt) {
    const auto* loop = stmt.as<Parallel>();
    if (loop == nullptr) return false;
    int64_t points = 1;
    for (const Expr& extent : loop->extents) points *= extent.as_int().value_or(1);
    bool found = false;
    visit_exprs(loop->body, [&](const Expr& node) {
      found = found || (node->buffer && node->buffer->scope == Scope::Fragment &&
                        product(static_shape(node->buffer)) > points);
    });
    return found;
  });
}

}  // namespace smalti::cuda
