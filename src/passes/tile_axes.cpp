#include "passes/tile_axes.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "arith/analyzer.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/tile_loops.h"

namespace smalti {
namespace {

bool is_index(const Expr& expr) { return expr.type() == kInt32 || expr.type() == kInt64; }

bool compares_indices(const Expr& expr) {
  const Op op = expr.op();
  return (op == Op::Lt || op == Op::Le || op == Op::Eq || op == Op::Ne) && is_index(expr.arg(0));
}

/// With the variables that stand for indices made of `block` written out.
Block with_places_written_out(const Block& body, const Expr& block) {
  ExprMap<Expr> values;
  visit(body, [&](const Stmt& stmt) {
    const auto* let = stmt.as<Let>();
    if (let == nullptr || let->value->reads_memory || !is_index(let->value)) return;
    const Expr value = substitute(let->value, values);
    if (uses(value, block) && value->size < 64) values[let->variable] = value;
  });
  if (values.empty()) return body;
  return rewrite(substitute(body, values), [&](const Stmt& stmt, Block& out) {
    const auto* let = stmt.as<Let>();
    if (let == nullptr || !values.contains(let->variable)) out.push_back(stmt);
  });
}

/// Marks the axes of tiles that run along the grid's axis, until every statement agrees with them.
class AxisFinder {
 public:
  AxisFinder(const Function& function, const Kernel& kernel, int axis)
      : function_(function), kernel_(kernel), axis_(axis), block_(kernel.block[axis]) {}

  std::optional<TileAxis> run() {
    gather(with_places_written_out(kernel_.body, block_));
    if (!is_plain_ || !find_side() || !only_stores_results()) return std::nullopt;
    for (size_t known = -1; known != marked_.size();) {
      known = marked_.size();
      if (!std::ranges::all_of(statements_, [&](const Stmt& each) { return agrees(each); }))
        return std::nullopt;
    }
    const Analyzer analyzer(function_, kernel_);
    const Expr blocks = analyzer.simplify(ceil_div(found_.extent, found_.side));
    const bool covers = same(blocks, analyzer.simplify(kernel_.grid[axis_]));
    if (!covers || found_.side % found_.unit != 0) return std::nullopt;
    // Such rows get realigned to cache lines, and a tile that straddles those is slow to load.
    if (found_.extent.as_int().value_or(0) % found_.unit != 0)
      found_.unit = std::gcd(found_.side, 8 * found_.unit);
    return found_;
  }

 private:
  using Axis = std::pair<uint64_t, int>;

  /// Lists the collective statements, with copies and fills as loops, and the heads of the others.
  void gather(const Block& body) {
    for (const Stmt& stmt : body) {
      const StmtKind kind = stmt.kind();
      if (kind == StmtKind::Copy || kind == StmtKind::Fill) {
        statements_.push_back(as_parallel_loop(stmt));
      } else if (kind == StmtKind::Parallel) {
        statements_.push_back(stmt);
      } else {
        statements_.push_back(map_bodies(stmt, [](const Block&) { return Block{}; }));
        for_each_body(stmt, [&](const Block& inner) { gather(inner); });
      }
    }
    is_plain_ = is_plain_ && !contains(body, [](const Stmt& stmt) {
                  const StmtKind kind = stmt.kind();
                  const auto* copy = stmt.as<Copy>();
                  return (kind >= StmtKind::Atomic && kind <= StmtKind::Issue &&
                          kind != StmtKind::Barrier) ||
                         kind == StmtKind::Threads || (copy != nullptr && copy->combine);
                });
  }

  bool find_side() {
    visit(statements_, [&](const Stmt& stmt) {
      const auto* store = stmt.as<Store>();
      if (store == nullptr || store->target->buffer->scope != Scope::Global) return;
      for (size_t axis = 0; axis < store->target->args.size(); ++axis) {
        const int64_t side = Linear::of(store->target.arg(axis)).coefficient(block_);
        if (side > 1) found_ = {side, store->target->buffer->shape[axis]};
      }
    });
    return found_.side > 1 && found_.extent.type() == kInt32;
  }

  /// A position that is computed twice must come out the same.
  bool only_stores_results() const {
    const BufferSet written = written_tensors(function_, kernel_);
    bool is_safe = std::ranges::none_of(effects_of(kernel_.body).reads,
                                        [&](const Buffer& read) { return written.contains(read); });
    visit_exprs(kernel_.body, [&](const Expr& node) {
      is_safe = is_safe && !same(node, kernel_.thread) && !(node->buffer && node->buffer->base);
    });
    return is_safe;
  }

  bool is_marked(const Buffer& tile, int axis) const { return marked_.contains({tile->id, axis}); }

  /// The counter that runs along the axis, or an undefined one.
  Expr counter_of(const Parallel& loop) const {
    Expr found;
    const auto offer = [&](const Expr& candidate) {
      const auto is_it = [&](const Expr& each) { return same(each, candidate); };
      const auto place = std::ranges::find_if(loop.variables, is_it) - loop.variables.begin();
      if (place < std::ssize(loop.variables) && loop.extents[place].is_int(found_.side))
        found = candidate;
    };
    visit_exprs(loop.body, [&](const Expr& node) {
      for (int axis = 0; node->buffer && axis < node->buffer->rank(); ++axis) {
        const Linear index = Linear::of(node.arg(axis));
        if (!is_marked(node->buffer, axis) && index.coefficient(block_) == 0) continue;
        for (const Term& term : index.terms()) offer(term.atom);
      }
    });
    return found;
  }

  /// Whether `expr` has the block and the counter only as the position `block × side + counter`,
  /// apart from the counter as an index of a tile.
  bool sees_only_position(const Expr& expr, const Expr& counter) {
    if (expr->buffer && expr->buffer->scope != Scope::Global) {
      for (int axis = 0; axis < expr->buffer->rank(); ++axis) {
        const Expr& index = expr.arg(axis);
        if (counter.defined() && same(index, counter) && expr->buffer->scope != Scope::Local) {
          if (!expr->buffer->shape[axis].is_int(found_.side)) return false;
          marked_.insert({expr->buffer->id, axis});
        } else if (is_marked(expr->buffer, axis) || !sees_only_position(index, counter)) {
          return false;
        }
      }
      return true;
    }
    if (expr->buffer && !expr->args.empty() && uses(expr->args.back(), block_))
      found_.unit = std::lcm(found_.unit, 128 / std::gcd<int>(expr->buffer->type.bits, 128));
    const auto all_do = [&](const Expr& parent) {
      return std::ranges::all_of(
          parent->args, [&](const Expr& each) { return sees_only_position(each, counter); });
    };
    if (!compares_indices(expr) && !is_index(expr)) return all_do(expr);
    const Linear first = Linear::of(is_index(expr) ? expr : expr.arg(0));
    const Linear second = is_index(expr) ? Linear() : Linear::of(expr.arg(1));
    const Linear sum = first - second;
    const int64_t steps = counter.defined() ? sum.coefficient(counter) : 0;
    if (sum.coefficient(block_) != steps * found_.side ||
        first.coefficient(block_) % found_.side != 0)
      return false;
    const auto is_fine = [&](const Term& term) {
      return same(term.atom, expr)            ? all_do(expr)
             : term.atom.op() == Op::Variable ? true
                                              : sees_only_position(term.atom, counter);
    };
    return std::ranges::all_of(first.terms(), is_fine) &&
           std::ranges::all_of(second.terms(), is_fine);
  }

  /// Whether each position has an element of its own, and those past the extent have none.
  bool writes_own_position(const Expr& target, const Expr& counter) const {
    const Buffer& buffer = target->buffer;
    if (buffer->scope == Scope::Local) return true;
    if (!counter.defined()) return buffer->scope != Scope::Global;
    const Linear position = Linear::term(block_, found_.side) + Linear::term(counter);
    for (int axis = 0; axis < buffer->rank(); ++axis) {
      const Linear gap = Linear::of(target.arg(axis)) - position;
      if (buffer->scope != Scope::Global ? same(target.arg(axis), counter)
                                         : gap.is_constant() && gap.constant() == 0 &&
                                               same(buffer->shape[axis], found_.extent))
        return true;
    }
    return false;
  }

  /// Whether axes that pair up are marked alike, and no other axis of the regions is marked.
  bool agree(const std::vector<const Region*>& regions,
             const std::vector<std::array<std::pair<const Region*, int>, 2>>& pairs) {
    std::set<std::pair<const Region*, int>> paired;
    for (const auto& pair : pairs) {
      paired.insert(pair.begin(), pair.end());
      const auto has_mark = [&](const auto& end) {
        return is_marked(end.first->buffer(), end.second);
      };
      if (std::ranges::none_of(pair, has_mark)) continue;
      for (const auto& [region, axis] : pair) {
        if (region->scope() == Scope::Global || region->extents[axis] != found_.side ||
            !region->buffer()->shape[axis].is_int(found_.side))
          return false;
        marked_.insert({region->buffer()->id, axis});
      }
    }
    return std::ranges::all_of(regions, [&](const Region* region) {
      int marks = 0;
      for (int axis = 0; axis < region->buffer()->rank(); ++axis) {
        if (is_marked(region->buffer(), axis)) {
          marks += paired.contains({region, axis}) ? 1 : 2;
        } else if (!sees_only_position(region->origin.arg(axis), {})) {
          return false;
        }
      }
      return marks <= 1;
    });
  }

  /// Of a reduction or a scan: every long axis but `across` pairs up.
  bool agree_but_across(const Region& source, const Region& destination, int across, bool keeps) {
    std::vector<std::array<std::pair<const Region*, int>, 2>> pairs;
    const std::vector<int> results = destination.long_axes();
    auto next = results.begin();
    for (const int axis : source.long_axes()) {
      if (axis != across) pairs.push_back({{{&source, axis}, {&destination, *next}}});
      if (axis != across || keeps) ++next;
    }
    return destination.scope() != Scope::Global && agree({&source, &destination}, pairs);
  }

  bool agrees(const Stmt& stmt) {
    if (const auto* gemm = stmt.as<Gemm>()) {
      const auto end = [](const Region& region, bool is_last) {
        return std::pair(&region, region.buffer()->rank() - (is_last ? 1 : 2));
      };
      return !gemm->is_sparse() && gemm->c.scope() != Scope::Global &&
             sees_only_position(gemm->clear, {}) &&
             agree({&gemm->a, &gemm->b, &gemm->c},
                   {{end(gemm->a, gemm->transpose_a), end(gemm->c, false)},
                    {end(gemm->b, !gemm->transpose_b), end(gemm->c, true)}});
    }
    if (const auto* reduce = stmt.as<Reduce>())
      return agree_but_across(reduce->source, reduce->destination, reduce->axis, false);
    if (const auto* scan = stmt.as<Scan>())
      return agree_but_across(scan->source, scan->destination, scan->axis, true);
    const auto* loop = stmt.as<Parallel>();
    const Expr counter = loop != nullptr ? counter_of(*loop) : Expr();
    return !contains({stmt}, [&](const Stmt& inner) {
      const auto* store = inner.as<Store>();
      bool is_fine = store == nullptr || writes_own_position(store->target, counter);
      for_each_expr(
          inner, [&](const Expr& expr) { is_fine = is_fine && sees_only_position(expr, counter); });
      return !is_fine;
    });
  }

  const Function& function_;
  const Kernel& kernel_;
  int axis_;
  Expr block_;
  Block statements_;
  bool is_plain_ = true;
  TileAxis found_;
  std::set<Axis> marked_;
};

/// With `start` for each `block × side`.
Expr restarted(const Expr& expr, const Expr& block, int64_t side, const Expr& start) {
  if (!uses(expr, block)) return expr;
  const auto inside = [&](const Expr& parent) {
    std::vector<Expr> args;
    for (const Expr& each : parent->args) args.push_back(restarted(each, block, side, start));
    return with_args(parent, args);
  };
  if (!is_index(expr)) return inside(expr);
  const Linear old = Linear::of(expr);
  Linear sum(old.constant());
  for (const auto& [atom, coefficient] : old.terms()) {
    if (same(atom, block)) {
      sum = sum + Linear::term(start, coefficient / side);
    } else {
      sum = sum + Linear::term(uses(atom, block) ? inside(atom) : atom, coefficient);
    }
  }
  return sum.to_expr(expr.type());
}

}  // namespace

bool TileAxis::may_overhang() const {
  const std::optional<int64_t> known = extent.as_int();
  return !known || (*known > side && round_up(*known, unit) % side != 0);
}

std::optional<TileAxis> tile_axis(const Function& function, const Kernel& kernel, int axis) {
  return AxisFinder(function, kernel, axis).run();
}

void shift_last_tile(Kernel& kernel, int axis, const TileAxis& tiles, int blocks) {
  const Expr& block = kernel.block[axis];
  const Expr start = variable(axis == 0 ? "x_start" : "y_start");
  // The unit stays a factor, for the alignment of the copies to be seen.
  const Expr last = ceil_div(maximum(tiles.extent - tiles.side, 0), tiles.unit);
  const Expr place = minimum(cast(kInt32, block) * (tiles.side / tiles.unit), last) * tiles.unit;
  Block body{Stmt(kernel.location, Let{start, place})};
  append(body,
         rewrite(with_places_written_out(kernel.body, block), [&](const Stmt& stmt, Block& out) {
           out.push_back(map_exprs(
               stmt, [&](const Expr& expr) { return restarted(expr, block, tiles.side, start); }));
         }));
  kernel.body = body;
  if (blocks > 1) kernel.grid[axis] = ceil_div(tiles.extent, tiles.side * blocks) * blocks;
}

}  // namespace smalti
