// Turns each Reduce into three steps that follow its source's layout: a thread merges its own
// slots, the lanes of a warp merge by shuffles, and what other threads hold comes through shared
// memory. Threads that hold copies of an element never merge with each other, so it counts once.
//
// From here on, per-thread code names a fragment's slot by the element that thread 0 holds there.
#include <algorithm>
#include <cmath>

#include "cuda/passes.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/liveness.h"
#include "passes/tile_loops.h"

namespace smalti::cuda {
namespace {

class ReductionExpander {
 public:
  ReductionExpander(Lowering& state, const Stmt& stmt, const Site& site)
      : state_(state),
        stmt_(stmt),
        site_(site),
        reduce_(*stmt.as<Reduce>()),
        source_(state.layout(reduce_.source.buffer())),
        result_(state.layout(reduce_.destination.buffer())),
        type_(reduce_.destination.type().is_narrow_float() ? kFloat32
                                                           : reduce_.destination.type()) {
    const int warp = state.machine.warp_size;
    int64_t place = 1;
    for (Digit digit : split_into_primes(source_.threads())) {
      if (digit.axis == reduce_.axis) {
        const bool is_lane =
            digit.extent == 2 && place < warp && is_power_of_two(place) && site.has_whole(warp);
        if (is_lane) lane_masks_.push_back(place);
        digit = is_lane ? Digit{2} : Digit{digit.extent, reduce_.axis, parts_};
        parts_ *= is_lane ? 1 : digit.extent;
      }
      partial_threads_.push_back(digit);
      place *= digit.extent;
    }
    for (const Digit& digit : source_.slots()) {
      if (digit.axis == reduce_.axis) own_.push_back(digit);
    }
  }

  void expand(Block& out) {
    if (parts_ == 1) return append(out, merge_in_warp(reduce_.destination.buffer()));
    Shape shape = result_.shape();
    shape[reduce_.axis] = parts_;
    const Layout layout(shape, partial_threads_, result_.slots());
    const Buffer partial =
        state_.allocate("partial", type_, Scope::Fragment, layout, stmt_.location());
    const Buffer scratch =
        state_.allocate("partials", type_, Scope::Shared, Layout::local(shape), stmt_.location());
    append(out, merge_in_warp(partial));
    out.push_back(loop_over(layout, [&](const std::vector<Expr>& point) -> Block {
      return {stmt_.with(Store{address(scratch, point), load(partial, point)})};
    }));
    const Expr total = address(state_.kernel.allocate("total", type_, Scope::Local, {1}), {0});
    out.push_back(loop_over(result_, [&](const std::vector<Expr>& point) -> Block {
      const Expr part = variable("part");
      std::vector<Expr> index = point;
      index[reduce_.axis] = part;
      const Buffer& result = reduce_.destination.buffer();
      return {stmt_.with(Store{total, nothing()}),
              stmt_.with(For{part, parts_, {merge_into(total, load(scratch, index))}}),
              stmt_.with(Store{address(result, point), cast(result->type, load(total))})};
    }));
  }

 private:
  Stmt loop_over(const Layout& layout,
                 const std::function<Block(const std::vector<Expr>&)>& body) const {
    Parallel loop = *parallel_loop(stmt_.location(), layout.shape(), body).as<Parallel>();
    loop.layout = layout.handle();
    return stmt_.with(loop);
  }

  /// What changes no result that it is merged into, not even a NaN.
  Expr nothing() const {
    const Combiner& combiner = reduce_.combiner;
    const bool skips_nan = type_.is_float() && combiner.op >= Op::Min && !combiner.propagate_nan;
    return skips_nan ? float_constant(type_, std::nan("")) : combiner.identity(type_);
  }

  Stmt merge_into(const Expr& cell, const Expr& value) const {
    return stmt_.with(Store{cell, reduce_.combiner(load(cell), value)});
  }

  /// The thread's element number `turn` of those that go into the result's slot `slot`.
  Expr element(const Expr& slot, const Expr& turn) const {
    std::vector<Expr> index = result_.index(0, slot);
    Expr& along = index[reduce_.axis];
    int64_t place = 1;
    for (const Digit& digit : own_) {
      along = along + turn / place % digit.extent * digit.stride;
      place *= digit.extent;
    }
    Expr value = cast(type_, reduce_.term(load(reduce_.source.buffer(), index)));
    const Expr position = along + source_.index(site_.thread, 0)[reduce_.axis];
    const int64_t size = source_.shape()[reduce_.axis];
    if (source_.padded_shape()[reduce_.axis] == size) return value;
    return select(position < size, value, nothing());
  }

  Block merge_in_warp(const Buffer& target) const {
    // Several chains in flight hide the latency of each step.
    const int64_t count = extent_of(own_);
    int64_t chains = 1;
    while (chains * result_.slot_count() < 4 && count % (2 * chains) == 0 && count >= 8 * chains)
      chains *= 2;
    const Buffer sums = state_.kernel.allocate("running", type_, Scope::Local, {chains});
    const Expr first = address(sums, {0});
    const SourceLocation& at = stmt_.location();
    return unrolled(at, "slot", result_.slot_count(), [&](const Expr& slot) {
      Block body;
      for (int64_t chain = 0; chain < chains; ++chain) {
        body.push_back(stmt_.with(Store{address(sums, {chain}), element(slot, chain)}));
      }
      append(
          body, unrolled(at, "turn", count - chains, [&](const Expr& turn) {
            return Block{merge_into(address(sums, {turn % chains}), element(slot, turn + chains))};
          }));
      for (int64_t chain = 1; chain < chains; ++chain)
        body.push_back(merge_into(first, load(sums, {chain})));
      for (const int64_t mask : lane_masks_) {
        const Expr other = variable("other", type_);
        body.push_back(stmt_.with(WarpExchange{Exchange::Xor, other, load(first), mask}));
        body.push_back(merge_into(first, other));
      }
      body.push_back(stmt_.with(
          Store{address(target, result_.index(0, slot)), cast(target->type, load(first))}));
      return body;
    });
  }

  Lowering& state_;
  const Stmt& stmt_;
  const Site& site_;
  const Reduce& reduce_;
  Layout source_;
  Layout result_;
  DataType type_;
  Digits own_;  ///< The slot digits along the axis.
  std::vector<int64_t> lane_masks_;
  Digits partial_threads_;
  int64_t parts_ = 1;  ///< The partial results of an element that shuffles cannot merge.
};

/// Notes how each fragment is read: by a Reduce just after the loop that fills it, or otherwise.
void sort_reads(const Block& block, BufferSet& at_once, BufferSet& otherwise) {
  for (size_t i = 0; i < block.size(); ++i) {
    const Stmt& stmt = block[i];
    const auto* reduce = stmt.as<Reduce>();
    const bool is_fresh = reduce != nullptr && i > 0 && block[i - 1].kind() == StmtKind::Parallel &&
                          overwrites(block[i - 1], reduce->source.buffer());
    for (const Buffer& tile : own_effects(stmt).reads)
      (is_fresh && tile == reduce->source.buffer() ? at_once : otherwise).insert(tile);
    for_each_body(stmt, [&](const Block& body) { sort_reads(body, at_once, otherwise); });
  }
}

}  // namespace

void expand_reductions(Lowering& state) {
  BufferSet held;
  sort_reads(state.kernel.body, state.fleeting, held);
  // What is only loaded is in flight all at once.
  visit(state.kernel.body, [&](const Stmt& stmt) {
    const auto* store = stmt.as<Store>();
    if (store != nullptr && contains(store->value, [](const Expr& node) {
          return node->buffer && node->buffer->scope == Scope::Global;
        }))
      held.insert(store->target->buffer);
  });
  for (const Buffer& tile : held) state.fleeting.erase(tile);
  state.rewrite([&](const Stmt& stmt, const Site& site, Block& out) {
    if (stmt.kind() != StmtKind::Reduce) return out.push_back(stmt);
    ReductionExpander(state, stmt, site).expand(out);
  });
}

}  // namespace smalti::cuda
