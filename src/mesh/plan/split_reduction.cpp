// See dataflow.h.
//
//   for k < 8: c += f(k)   ->   if s != 0: c = 0
//   store c                     for k < 2: c += f(2 * s + k)
//                               for each child of s in the tree: c += receive(child)
//                               if s != 0: send(c, parent) else: store c
#include <algorithm>
#include <bit>
#include <limits>

#include "ir/walk.h"
#include "mesh/plan/dataflow.h"
#include "mesh/plan/running_softmax.h"
#include "passes/access.h"
#include "passes/liveness.h"
#include "passes/tile_loops.h"

namespace smalti::mesh {
namespace {

bool mentions(const Expr& expr, const Buffer& tile) {
  return contains(
      expr, [&](const Expr& node) { return node->buffer && storage_of(node->buffer) == tile; });
}

/// How a statement merges something into the tile, if it does nothing else with it.
std::optional<Op> merge_of(const Stmt& stmt, const Buffer& tile) {
  if (const auto* gemm = stmt.as<Gemm>()) {
    if (gemm->c.buffer() != tile || !gemm->clear.is_int(0) || mentions(gemm->a.origin, tile) ||
        mentions(gemm->b.origin, tile)) {
      return std::nullopt;
    }
    return Op::Add;
  }
  if (const auto* reduce = stmt.as<Reduce>()) {
    if (reduce->destination.buffer() != tile || reduce->clear || reduce->combiner.propagate_nan ||
        mentions(reduce->source.origin, tile)) {
      return std::nullopt;
    }
    return reduce->combiner.op;
  }
  const auto* store = stmt.as<Store>();
  if (store == nullptr || store->target->buffer != tile || store->value->args.size() != 2 ||
      std::ranges::any_of(store->target->args, [&](const Expr& i) { return mentions(i, tile); })) {
    return std::nullopt;
  }
  for (size_t side = 0; side < 2; ++side) {
    if (same(store->value.arg(side), load(store->target)) &&
        !mentions(store->value.arg(1 - side), tile)) {
      return store->value.op();
    }
  }
  return std::nullopt;
}

/// The one way in which the body merges into the tile.
std::optional<Op> accumulation(const Block& body, const Buffer& tile) {
  std::set<std::optional<Op>> ways;
  visit(body, [&](const Stmt& stmt) {
    bool touches = false;
    for_each_expr(stmt, [&](const Expr& expr) { touches = touches || mentions(expr, tile); });
    if (touches) ways.insert(merge_of(stmt, tile));
  });
  if (ways.size() != 1 || tile->scope == Scope::Local || tile->type.is_narrow_float()) return {};
  const std::optional<Op> op = *ways.begin();
  return op == Op::Add || op == Op::Max || op == Op::Min ? op : std::nullopt;
}

/// With a loop for each store of a Parallel loop whose points keep to their own elements, so that
/// liveness sees which comes first.
Block one_store_each(const Block& body) {
  return rewrite(body, [](const Stmt& stmt, Block& out) {
    const auto* loop = stmt.as<Parallel>();
    const BufferSet written = effects_of(stmt).writes;
    bool apart = loop != nullptr && std::ranges::all_of(loop->body, [](const Stmt& each) {
                   return each.kind() == StmtKind::Store;
                 });
    visit_exprs({stmt}, [&](const Expr& expr) {
      apart = apart && (!expr->buffer || !written.contains(storage_of(expr->buffer)) ||
                        std::ranges::equal(expr->args, loop->variables, same));
    });
    if (!apart) return out.push_back(stmt);
    for (const Stmt& store : loop->body)
      out.push_back(stmt.with(Parallel{loop->variables, loop->extents, {store}}));
  });
}

bool has_effects(const Stmt& stmt) {
  return as_store(stmt) != nullptr || stmt.kind() == StmtKind::Print;
}

/// Brings a core's sums and another's under the greater of their peaks, and adds them.
Block merge_softmax(const RunningSoftmax& softmax, const BufferMap<Buffer>& arriving,
                    Kernel& kernel, const SourceLocation& at) {
  const Buffer& peak = softmax.peak;
  const Shape rows = static_shape(peak);
  std::array<Buffer, 2> scales;
  for (Buffer& scale : scales)
    scale = kernel.allocate("rescale", kFloat32, Scope::Fragment, rows, at);
  Block merge;
  const auto each = [&](const Buffer& tile,
                        const std::function<Expr(const std::vector<Expr>&)>& value) {
    merge.push_back(parallel_loop(at, static_shape(tile), [&](const std::vector<Expr>& i) {
      return Block{Stmt(at, Store{address(tile, i), value(i)})};
    }));
  };
  const std::array peaks{peak, arriving.at(peak)};
  const auto top = [&](const std::vector<Expr>& i) {
    return maximum(load(peaks[0], i), load(peaks[1], i));
  };
  for (size_t side = 0; side < 2; ++side) {
    each(scales[side], [&](const std::vector<Expr>& i) {
      return apply(Op::Exp2,
                   {(load(peaks[side], i) - top(i)) * float_constant(kFloat32, softmax.rate)});
    });
  }
  each(peak, top);
  for (const Buffer& sum : softmax.sums) {
    each(sum, [&](const std::vector<Expr>& i) {
      return load(sum, i) * load(scales[0], {i[0]}) +
             load(arriving.at(sum), i) * load(scales[1], {i[0]});
    });
  }
  return merge;
}

}  // namespace

std::optional<StagedKernel> split_reduction(StagedKernel staged, int64_t ways, bool fast_math) {
  const Block body = staged.kernel.body;
  const auto main = std::ranges::find_if(body, [](const Stmt& stmt) {
    return stmt.as<For>() != nullptr && stmt.as<For>()->extent.as_int() &&
           contains(Block{stmt}, [](const Stmt& inner) { return as_load(inner) != nullptr; });
  });
  if (main == body.end() || contains(Block(body.begin(), main + 1), has_effects)) return {};
  // Other cores would load what the first is about to overwrite.
  const auto loads_written = [&](const Stmt& stmt) {
    return as_load(stmt) && staged.written.contains(storage_of(as_load(stmt)->source.buffer()));
  };
  if (contains(Block(body.begin(), main + 1), loads_written)) return {};
  For loop = *main->as<For>();
  const int64_t trips = *loop.extent.as_int();
  const int64_t share = ceil_div(trips, ways);
  if ((ways - 1) * share >= trips) return {};

  const Expr part = variable(loop.variable->name + " split");
  const Expr level = variable("level");
  const Expr distance = Expr(1) << level;
  Block clear;
  Block receive;
  Block merge;
  Block send;
  const Block trip = one_store_each(loop.body);
  BufferSet carried;
  for (const Buffer& tile : effects_of(loop.body).writes) {
    if (reads_old_contents(trip, tile) || is_live_after(body, *main, tile)) carried.insert(tile);
  }
  // Under another peak, each weight is rounded differently.
  const RunningSoftmax softmax =
      (fast_math ? find_running_softmax(loop.body, carried) : std::nullopt)
          .value_or(RunningSoftmax());
  BufferMap<Buffer> arrived;
  for (const Buffer& tile : carried) {
    const bool rescaled = tile == softmax.peak || softmax.sums.contains(tile);
    const std::optional<Op> op = rescaled ? Op::Add : accumulation(loop.body, tile);
    if (!op) return {};
    const Combiner combiner{*op};
    const Region total = Region::whole(tile);
    const auto like_total = [&] {
      return Region::whole(staged.kernel.allocate(tile->name, tile->type, Scope::Shared,
                                                  total.extents, tile->location));
    };
    const Region arriving = like_total();
    const Region leaving = like_total();
    arrived[tile] = arriving.buffer();
    // A finite peak, so that a core whose scores are all hidden sums zeros and not NaNs.
    const double least = std::numeric_limits<float>::lowest() / (2 * std::max(softmax.rate, 1.));
    clear.push_back(main->with(Fill{total, tile == softmax.peak ? float_constant(kFloat32, least)
                                                                : combiner.identity(tile->type)}));
    receive.push_back(main->with(Extern{kReceive, {arriving.origin, part + distance}}));
    send.push_back(main->with(Copy{total, leaving}));
    send.push_back(main->with(Extern{kSend, {leaving.origin, part & (part - 1)}}));
    if (rescaled) continue;
    merge.push_back(parallel_loop(main->location(), total.extents, [&](const std::vector<Expr>& i) {
      return Block{
          main->with(Store{total.at(i), combiner(load(total.at(i)), load(arriving.at(i)))})};
    }));
  }
  if (clear.empty()) return {};
  if (softmax.peak) append(merge, merge_softmax(softmax, arrived, staged.kernel, main->location()));
  append(receive, merge);
  loop.body = substitute(loop.body, {{loop.variable, part * share + loop.variable}});
  loop.extent = trips % ways == 0 ? Expr(share) : minimum(share, trips - part * share);
  const Expr has_child = eq(part % (distance * 2), 0) && part + distance < ways;
  const auto levels = static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(ways - 1)));

  Block& result = staged.kernel.body;
  result.assign(body.begin(), main);
  result.push_back(main->with(If{ne(part, 0), clear}));
  result.push_back(main->with(loop));
  result.push_back(main->with(For{level, levels, {main->with(If{has_child, receive})}}));
  result.push_back(main->with(If{ne(part, 0), send, Block(main + 1, body.end())}));
  staged.axes.push_back({part, ways});
  return staged;
}

}  // namespace smalti::mesh
