// Gives each Parallel loop the layout under which its threads hold the most of what it touches.
// A fragment that they do not hold goes through shared memory, and so does one that a per-thread
// statement reads. Needs a layout for every fragment; afterwards every fragment access is resident.
//
//   parallel: b[j, i] = a[i, j]   ->   parallel: s[i, j] = a[i, j];  parallel: b[j, i] = s[i, j]
#include <fmt/format.h>

#include <algorithm>

#include "cuda/passes.h"
#include "cuda/tiles/placement.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/check_parallel_loops.h"
#include "passes/liveness.h"
#include "passes/tile_loops.h"

namespace smalti::cuda {
namespace {

/// Whether copies of an iteration could see each other's effects on memory.
bool must_run_once(const Parallel& loop, const Function& function) {
  const Effects effects = effects_of(loop.body);
  const auto is_seen = [&](const Buffer& buffer) {
    return (buffer->scope == Scope::Global || buffer->scope == Scope::Shared) &&
           (effects.reads.contains(buffer) || function.may_alias.contains(buffer));
  };
  return std::any_of(effects.writes.begin(), effects.writes.end(), is_seen) ||
         contains(loop.body, [](const Stmt& stmt) { return stmt.kind() == StmtKind::Extern; });
}

class Binder {
 public:
  explicit Binder(Lowering& state) : state_(state), analyzer_(with_loop_bounds(state)) {}

  Block bind(const Block& block, int threads) {
    Block out;
    for (const Stmt& stmt : block) {
      if (stmt.kind() == StmtKind::Parallel) {
        bind_loop(stmt, threads, out);
      } else if (!contains({stmt}, is_collective) && !leaves_early({stmt})) {
        bind_private(stmt, threads, out);
      } else {
        const auto* range = stmt.as<Threads>();
        const Stmt bound = map_bodies(stmt, [&](const Block& body) {
          Block inside = bind(body, range != nullptr ? range->range.count : threads);
          if (stmt.kind() == StmtKind::For) convert_before(inside, out);
          return inside;
        });
        out.push_back(bound);
      }
    }
    return out;
  }

 private:
  /// A fragment that a loop only reads is converted once, before it.
  void convert_before(Block& body, Block& out) const {
    const BufferSet written = effects_of(body).writes;
    std::erase_if(body, [&](const Stmt& stmt) {
      const auto is_same = [&](const Stmt& each) { return each.identity() == stmt.identity(); };
      if (std::ranges::none_of(for_reading_, is_same) ||
          written.contains(*effects_of(stmt).reads.begin()))
        return false;
      out.push_back(stmt);
      return true;
    });
  }

  /// A copy between whole tiles, under the layout of the fragment `by`.
  Stmt transfer(const Buffer& from, const Buffer& to, const Buffer& by, const Stmt& cause) const {
    const Stmt stmt =
        parallel_loop(cause.location(), static_shape(from), [&](const std::vector<Expr>& point) {
          return Block{cause.with(Store{address(to, point), load(from, point)})};
        });
    Parallel loop = *stmt.as<Parallel>();
    loop.layout = state_.kernel.layouts.at(by);
    return stmt.with(loop);
  }

  Buffer scratch_for(const Buffer& fragment, const Stmt& cause, const char* reason) {
    state_.note(cause.location(),
                fmt::format("{} is converted through shared memory: {}", fragment->name, reason));
    return state_.kernel.allocate(fragment->name + "_moved", fragment->type, Scope::Shared,
                                  static_shape(fragment), cause.location());
  }

  BufferSet strangers(const LoopPlacement& placement, const Layout& layout, bool once) {
    BufferSet fragments;
    for (const FragmentAccess& access : placement.accesses()) {
      const Layout& held = state_.layout(access.fragment);
      if ((once && access.writes && layout.is_replicated()) ||
          !placement.is_resident(access, layout, held, analyzer_)) {
        fragments.insert(access.fragment);
      }
    }
    return fragments;
  }

  void bind_loop(const Stmt& stmt, int threads, Block& out) {
    Parallel loop = *stmt.as<Parallel>();
    const LoopPlacement placement(loop, state_.kernel, threads, analyzer_);
    if (const Buffer& tensor = placement.unaligned(); tensor && state_.kernel.condition.is_int(1)) {
      state_.note(
          stmt.location(),
          fmt::format(
              "{} is accessed an element at a time, since its rows may not start on 4 bytes",
              tensor->name));
    }
    std::vector<Layout> candidates;
    for (const FragmentAccess& access : placement.accesses()) {
      const auto guess = placement.follow(access, state_.layout(access.fragment));
      if (guess &&
          std::find(candidates.begin(), candidates.end(), guess->layout) == candidates.end()) {
        candidates.push_back(guess->layout);
      }
    }
    candidates.push_back(placement.coalesced());
    if (loop.layout && loop.layout->thread_count() == threads &&
        loop.layout->shape() == placement.shape()) {
      candidates = {*loop.layout};
    }

    const bool once = must_run_once(loop, state_.function);
    BufferSet moved;
    int64_t least = Interval::kInfinity;
    for (const Layout& candidate : candidates) {
      if (candidate.slot_count() >= least) continue;
      // In steps of one thread: the iterations, and a barrier and two passes for each conversion.
      constexpr int64_t kConversion = 64;
      int64_t cost = candidate.slot_count();
      const BufferSet fragments = strangers(placement, candidate, once);
      for (const Buffer& fragment : fragments)
        cost += kConversion + 2 * state_.layout(fragment).slot_count();
      if (cost >= least) continue;
      least = cost;
      moved = fragments;
      loop.layout = candidate.handle();
    }

    // Only in its own thread's registers may several iterations merge into one element.
    if (!moved.empty())
      check_iterations(stmt, analyzer_, [&](const Buffer& each) { return moved.contains(each); });
    Block after;
    const Effects effects = effects_of(stmt);
    for (const Buffer& fragment : moved) {
      const Buffer scratch =
          scratch_for(fragment, stmt, "other threads hold what this statement needs");
      const bool writes = effects.writes.contains(fragment);
      if (!writes || !overwrites(stmt, fragment))
        out.push_back(transfer(fragment, scratch, fragment, stmt));
      if (!writes) for_reading_.push_back(out.back());
      if (writes) after.push_back(transfer(scratch, fragment, fragment, stmt));
      loop.body = replace_buffer(loop.body, fragment, scratch);
    }
    out.push_back(stmt.with(loop));
    append(out, after);
  }

  /// A statement of each thread needs the whole of a fragment.
  void bind_private(const Stmt& stmt, int threads, Block& out) {
    Effects effects = effects_of(stmt);
    effects.reads.insert(effects.writes.begin(), effects.writes.end());
    Block body{stmt};
    Block after;
    for (const Buffer& fragment : effects.reads) {
      if (fragment->scope != Scope::Fragment) continue;
      const Digits& digits = state_.layout(fragment).threads();
      if (std::all_of(digits.begin(), digits.end(),
                      [](const Digit& d) { return d.is_replicated(); })) {
        continue;
      }
      if (state_.layout(fragment).thread_count() != threads) {
        throw CompileError(
            stmt.location(),
            fmt::format("{} is spread over more threads than run this statement", fragment->name),
            "Copy it to shared memory first.");
      }
      const Buffer scratch = scratch_for(fragment, stmt, "it is indexed outside T.Parallel");
      out.push_back(transfer(fragment, scratch, fragment, stmt));
      if (!effects.writes.contains(fragment)) {
        for_reading_.push_back(out.back());
        body = replace_buffer(body, fragment, scratch);
        continue;
      }
      const Buffer whole =
          state_.allocate(fragment->name, fragment->type, Scope::Fragment,
                          replicated_layout(static_shape(fragment), threads), stmt.location());
      out.push_back(transfer(scratch, whole, whole, stmt));
      body = replace_buffer(body, fragment, whole);
      append(after,
             {transfer(whole, scratch, whole, stmt), transfer(scratch, fragment, fragment, stmt)});
    }
    append(out, body);
    append(out, after);
  }

  Lowering& state_;
  Analyzer analyzer_;
  Block for_reading_;  ///< The conversions whose shared tile nothing else writes.
};

}  // namespace

void bind_loops(Lowering& state) {
  const Block body = state.kernel.body;
  state.kernel.body = Binder(state).bind(body, state.kernel.threads);
}

}  // namespace smalti::cuda
