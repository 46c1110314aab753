// Leaves fewer forms for the later passes. Afterwards:
//  - no fragment has a view;
//  - conditions, loop extents and the operands of collective statements read no memory;
//  - a Parallel loop has constant extents and a bounded number of points;
//  - a Reduce takes a whole fragment, and writes a fragment of its own with the same rank;
//  - a Fill with zero just before a Gemm on the same tile has become the Gemm's `clear`.
#include <fmt/format.h>

#include <algorithm>

#include "cuda/passes.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/tile_loops.h"

namespace smalti::cuda {
namespace {

/// An element of a view, as the element of its base that has the same bits.
Expr in_base(const Expr& element) {
  const Buffer& view = element->buffer;
  const Shape from = static_shape(view);
  const Shape to = static_shape(view->base);
  const std::vector<Expr> index =
      Layout::local(to).index(0, Layout::local(from).slot(element->args));
  const Expr moved = with_buffer(element, view->base, index);
  return element.op() == Op::Load ? reinterpret(view->type, moved) : moved;
}

bool is_fragment_view(const Expr& node) {
  return node->buffer && node->buffer->base && node->buffer->scope == Scope::Fragment;
}

class Normaliser {
 public:
  explicit Normaliser(Lowering& state) : state_(state), kernel_(state.kernel) {}

  /// A view of another width would need a layout that keeps neighbours in one thread.
  void demote_resized_fragments() {
    BufferMap<Buffer> demoted;
    visit_exprs(kernel_.body, [&](const Expr& node) {
      if (!is_fragment_view(node)) return;
      const Buffer& base = node->buffer->base;
      if (node->buffer->type.bits == base->type.bits || demoted.contains(base)) return;
      demoted[base] = kernel_.allocate(base->name, base->type, Scope::Shared, static_shape(base),
                                       base->location);
      state_.note(base->location,
                  fmt::format("{} is kept in shared memory, since it is viewed as {}", base->name,
                              node->buffer->type.name()),
                  true);
    });
    if (demoted.empty()) return;
    kernel_.body = rewrite_exprs(kernel_.body, [&](const Expr& node) {
      if (!node->buffer || !demoted.contains(storage_of(node->buffer))) return node;
      Buffer& target = demoted[node->buffer];
      if (!target) {
        target = make_view(demoted.at(node->buffer->base), node->buffer->type, node->buffer->shape);
      }
      return with_buffer(node, target, node->args);
    });
  }

  void add(const Stmt& original, const Site& site, Block& out) {
    if (const auto* repeat = original.as<While>(); repeat && repeat->condition->reads_memory) {
      const Expr more = variable("more", kBool);
      Block body = without_views({original.with(Let{more, repeat->condition}),
                                  original.with(If{!more, {original.with(Break{})}})});
      append(body, repeat->body);
      out.push_back(original.with(While{bool_constant(true), body}));
      return;
    }
    Block parts;
    const Stmt stmt = with_fixed_operands(original, parts);
    if (stmt.kind() == StmtKind::Parallel) {
      parts.push_back(with_constant_extents(stmt, site.analyzer));
    } else if (stmt.kind() == StmtKind::Reduce) {
      split_reduction(stmt, parts);
    } else if (stmt.kind() == StmtKind::Gemm) {
      add_gemm(stmt, parts, out);
    } else {
      parts.push_back(stmt);
    }
    append(out, without_views(parts));
  }

 private:
  static Stmt with_fixed_operands(const Stmt& stmt, Block& out) {
    const bool is_control = stmt.kind() == StmtKind::If || stmt.kind() == StmtKind::For;
    if (!is_control && !is_collective(stmt)) return stmt;
    const auto fix = [&](const Expr& value) {
      if (!value->reads_memory) return value;
      Expr fixed = variable("value", value.type());
      out.push_back(stmt.with(Let{fixed, value}));
      return fixed;
    };
    return map_exprs(stmt, [&](const Expr& expr) {
      if (expr.op() != Op::Address) return fix(expr);
      std::vector<Expr> indices = expr->args;
      std::transform(indices.begin(), indices.end(), indices.begin(), fix);
      return with_args(expr, indices);
    });
  }

  /// The most that a loop variable can be if it indexes a fragment.
  static int64_t fragment_limit(const Parallel& loop, const Expr& counter) {
    int64_t limit = Interval::kInfinity;
    for (const Stmt& stmt : loop.body) {
      for_each_expr(stmt, [&](const Expr& expr) {
        if (contains(expr, [](const Expr& node) { return node.op() == Op::Select; })) return;
        visit(expr, [&](const Expr& node) {
          if (!node->buffer || node->buffer->scope != Scope::Fragment) return;
          for (size_t axis = 0; axis < node->args.size(); ++axis) {
            if (same(node.arg(axis), counter))
              limit = std::min(limit, static_shape(node->buffer)[axis]);
          }
        });
      });
    }
    return leaves_early(loop.body) ? Interval::kInfinity : limit;
  }

  /// Cuts long and dynamic axes into chunks, which a serial loop walks.
  Stmt with_constant_extents(const Stmt& stmt, const Analyzer& analyzer) const {
    constexpr int64_t kMostPoints = 1 << 22;
    Parallel loop = *stmt.as<Parallel>();
    std::vector<For> chunks;
    int64_t points = 1;
    for (size_t axis = loop.extents.size(); axis-- > 0;) {
      const Expr extent = loop.extents[axis];
      const Expr counter = loop.variables[axis];
      const int64_t most = std::max<int64_t>(
          1, std::min(analyzer.bounds(extent).high, fragment_limit(loop, counter)));
      const bool fits = most <= (extent.as_int() ? kMostPoints : kMostPoints / 64) / points;
      const int64_t size = fits ? most : ceil_div(int64_t{8} * kernel_.threads, points);
      points *= size;
      if (extent.is_int(size) && counter.type() == kInt32) continue;
      loop.variables[axis] = variable(counter->name);
      loop.extents[axis] = size;
      Expr position = loop.variables[axis];
      if (!fits) {
        chunks.push_back({variable("chunk", extent.type()), ceil_div(extent, size)});
        position = chunks.back().variable * size + position;
      }
      loop.body = {stmt.with(If{position < extent, substitute(loop.body, {{counter, position}})})};
    }
    Stmt result = stmt.with(loop);
    for (For& chunk : chunks) {
      chunk.body = {result};
      result = stmt.with(chunk);
    }
    return result;
  }

  Region temporary(const Region& like, const Shape& shape, DataType type, const Stmt& stmt) {
    return Region::whole(
        kernel_.allocate(like.buffer()->name, type, Scope::Fragment, shape, stmt.location()));
  }

  void split_reduction(const Stmt& stmt, Block& out) {
    Reduce reduce = *stmt.as<Reduce>();
    const Region& source = stmt.as<Reduce>()->source;
    const Region& destination = stmt.as<Reduce>()->destination;
    if (source.scope() != Scope::Fragment || !source.is_whole() || source.buffer()->base) {
      reduce.source = temporary(source, source.extents, source.type(), stmt);
      out.push_back(stmt.with(Copy{source, reduce.source}));
    }
    reduce.destination =
        temporary(destination, source.slice(reduce.axis, 0, 1).extents, destination.type(), stmt);
    const bool merges = !std::exchange(reduce.clear, true);
    out.push_back(stmt.with(reduce));
    out.push_back(parallel_loop(
        stmt.location(), destination.long_extents(), [&](const std::vector<Expr>& point) -> Block {
          const Expr target = destination.at_long(point);
          const Expr value = load(reduce.destination.at_long(point));
          // Of nothing but NaNs, `expand_reductions` gives a NaN.
          const Expr start = merges ? load(target) : reduce.combiner.identity(value.type());
          const bool starts = merges || (value.type().is_float() && reduce.combiner.op >= Op::Min);
          return {stmt.with(Store{target, starts ? reduce.combiner(start, value) : value})};
        }));
  }

  void add_gemm(const Stmt& stmt, Block& parts, Block& before) {
    Gemm gemm = *stmt.as<Gemm>();
    absorb_clear(gemm, stmt, before);
    Block after;
    for (Region* region : {&gemm.a, &gemm.b, &gemm.c, &gemm.metadata}) {
      if (!region->origin.defined() || !is_fragment_view(region->origin)) continue;
      const Region copy = temporary(*region, region->extents, region->type(), stmt);
      if (region != &gemm.c || !gemm.clear.is_int(1))
        parts.push_back(stmt.with(Copy{*region, copy}));
      if (region == &gemm.c) after.push_back(stmt.with(Copy{copy, *region}));
      *region = copy;
    }
    parts.push_back(stmt.with(gemm));
    append(parts, after);
  }

  static void absorb_clear(Gemm& gemm, const Stmt& stmt, Block& before) {
    const Buffer& tile = storage_of(gemm.c.buffer());
    if (tile->scope != Scope::Fragment || tile == storage_of(gemm.a.buffer()) ||
        tile == storage_of(gemm.b.buffer())) {
      return;
    }
    constexpr size_t kLookBack = 8;
    for (size_t i = before.size(); i-- > 0 && before.size() - i <= kLookBack;) {
      const auto* fill = before[i].as<Fill>();
      if (fill != nullptr && same(fill->destination.origin, gemm.c.origin) &&
          fill->destination.extents == gemm.c.extents && fill->value.op() == Op::Constant &&
          fill->value->bits == 0 && !stmt.as<Gemm>()->self_timed) {
        before.erase(before.begin() + static_cast<ptrdiff_t>(i));
        gemm.clear = bool_constant(true);
        return;
      }
      if (effects_of(before[i]).touches(tile) || leaves_early({before[i]})) return;
    }
  }

  static Block without_views(const Block& block) {
    const auto mentions_view = [](const Stmt& stmt) {
      bool found = false;
      for_each_expr(stmt, [&](const Expr& e) { found = found || contains(e, is_fragment_view); });
      return found;
    };
    if (!contains(block, mentions_view)) return block;
    return smalti::rewrite(block, [&](const Stmt& stmt, Block& out) {
      const bool is_tile = stmt.kind() == StmtKind::Copy || stmt.kind() == StmtKind::Fill;
      if (is_tile && mentions_view(stmt))
        return append(out, without_views({as_parallel_loop(stmt)}));
      out.push_back(map_exprs(stmt, [](const Expr& expr) {
        return smalti::rewrite(expr,
                               [](const Expr& e) { return is_fragment_view(e) ? in_base(e) : e; });
      }));
      if (const auto* store = out.back().as<Store>()) {
        out.back() =
            stmt.with(Store{store->target, reinterpret(store->target->buffer->type, store->value)});
      }
    });
  }

  Lowering& state_;
  Kernel& kernel_;
};

bool is_range_barrier(const Lowering& state, const Stmt& stmt, const Site& site) {
  const auto* barrier = stmt.as<Barrier>();
  return barrier != nullptr && !barrier->warp_only && site.range.count < state.kernel.threads;
}

/// Whether each thread has as many barriers of ranges as any other, so that they can pair up.
bool range_barriers_match(Lowering& state) {
  std::vector<int> counts(static_cast<size_t>(state.kernel.threads));
  state.rewrite([&](const Stmt& stmt, const Site& site, Block& out) {
    if (is_range_barrier(state, stmt, site))
      std::for_each_n(counts.begin() + site.range.first, site.range.count, [](int& n) { ++n; });
    out.push_back(stmt);
  });
  return std::ranges::min(counts) == std::ranges::max(counts);
}

void join_range_barriers(Lowering& state) {
  const int threads = round_up(state.kernel.threads, state.machine.warp_size);
  state.rewrite([&](const Stmt& stmt, const Site& site, Block& out) {
    const bool joins = is_range_barrier(state, stmt, site);
    out.push_back(joins ? issue(stmt.location(), "bar.sync", {0, threads}) : stmt);
  });
}

}  // namespace

void normalise(Lowering& state) {
  // A program that places all its barriers means the whole block by each.
  if (!state.options.automatic_barriers && range_barriers_match(state)) join_range_barriers(state);
  Normaliser normaliser(state);
  normaliser.demote_resized_fragments();
  state.rewrite(
      [&](const Stmt& stmt, const Site& site, Block& out) { normaliser.add(stmt, site, out); });
}

}  // namespace smalti::cuda
