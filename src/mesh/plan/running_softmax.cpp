// Follows one trip of the loop, and works out how each value depends on the peak of its row.
#include "mesh/plan/running_softmax.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "arith/linear.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/tile_loops.h"

namespace smalti::mesh {
namespace {

/// A multiple of the peak before the trip, and one of the peak after it.
using Peaks = std::array<double, 2>;

struct Dependence {
  enum class Kind : uint8_t {
    Power,  ///< Something free of the peak, times exp2(rate × peaks).
    Sum,    ///< Something free of the peak, plus `peaks`.
    Unknown,
  };

  Kind kind = Kind::Power;
  Peaks peaks{};
  bool bare = false;  ///< The free part is 1 in a power, and 0 in a sum.
  Buffer carried;     ///< A power that has what this tile held before the trip as one of its terms.

  bool is_free() const { return kind == Kind::Power && peaks == Peaks{} && !carried; }
  bool is_peak(size_t which) const {
    return kind == Kind::Sum && bare && peaks[which] == 1 && peaks[1 - which] == 0;
  }
};

using Kind = Dependence::Kind;

Dependence unknown() { return {Kind::Unknown}; }

class Trip {
 public:
  Trip(const Buffer& peak, const BufferSet& sums) {
    for (const Buffer& sum : sums) tiles_[sum] = {Kind::Power, {-1, 0}, false, sum};
    tiles_[peak] = {Kind::Sum, {1, 0}, true};
  }

  double rate = 0;

  Dependence of(const Buffer& tile) const {
    const auto found = tiles_.find(storage_of(tile));
    return found == tiles_.end() ? Dependence() : found->second;
  }

  void follow(const Stmt& stmt) {
    const auto* copy = stmt.as<Copy>();
    const auto* gemm = stmt.as<Gemm>();
    const auto* reduce = stmt.as<Reduce>();
    const Effects effects = effects_of(stmt);
    const auto is_free = [&](const Buffer& tile) { return of(tile).is_free(); };
    if (std::ranges::all_of(effects.reads, is_free) && std::ranges::all_of(effects.writes, is_free))
      return;
    if (stmt.kind() == StmtKind::Fill || (copy != nullptr && !copy->combine)) {
      if (follow_elements(*as_parallel_loop(stmt).as<Parallel>())) return;
    } else if (const auto* loop = stmt.as<Parallel>()) {
      if (follow_elements(*loop)) return;
    } else if (gemm != nullptr && gemm->c.is_whole() && gemm->a.is_whole() && !gemm->transpose_a &&
               of(gemm->b.buffer()).is_free() && gemm->clear.as_int()) {
      return merge(gemm->c.buffer(), Op::Add, of(gemm->a.buffer()), gemm->clear.is_int(1));
    } else if (reduce != nullptr && reduce->source.is_whole() && reduce->destination.is_whole() &&
               reduce->source.buffer()->rank() == 2 && reduce->axis == 1 && !reduce->absolute) {
      return merge(reduce->destination.buffer(), reduce->combiner.op, of(reduce->source.buffer()),
                   reduce->clear);
    }
    for (const Buffer& tile : effects.writes) tiles_[tile] = unknown();
  }

 private:
  /// Merges the terms of each row into the tile.
  void merge(const Buffer& tile, Op op, Dependence terms, bool clear) {
    if (terms.kind != Kind::Power || terms.carried || (op != Op::Add && !terms.is_free()))
      terms = unknown();
    terms.bare = false;
    tiles_[storage_of(tile)] = clear ? terms : combined(op, of(tile), terms);
  }

  /// Whether the element is the loop's own: [i] of a vector, or [i, j] of a matrix.
  static bool is_own(const Expr& element, const Parallel& loop) {
    const Buffer& tile = element->buffer;
    for (int axis = 0; axis < tile->rank(); ++axis) {
      if (axis >= std::ssize(loop.variables) ||
          !same(Linear::of(element.arg(axis)).to_expr(), loop.variables[axis]) ||
          !same(tile->shape[axis], loop.extents[axis]))
        return false;
    }
    return !tile->base && tile->rank() <= 2;
  }

  bool follow_elements(const Parallel& loop) {
    for (const Stmt& stmt : loop.body) {
      const auto* store = stmt.as<Store>();
      if (const auto* let = stmt.as<Let>()) {
        variables_[let->variable] = of(let->value, loop);
      } else if (store != nullptr && is_own(store->target, loop) &&
                 store->target->args.size() == loop.variables.size()) {
        tiles_[store->target->buffer] = of(store->value, loop);
      } else {
        return false;
      }
    }
    return true;
  }

  static Dependence scaled(Dependence sum, double factor) {
    for (double& each : sum.peaks) each *= factor;
    return sum;
  }

  Dependence combined(Op op, const Dependence& a, const Dependence& b) {
    if (a.kind == Kind::Unknown || b.kind == Kind::Unknown) return unknown();
    if (a.is_free() && b.is_free()) return {};
    const Peaks both{a.peaks[0] + b.peaks[0], a.peaks[1] + b.peaks[1]};
    const auto is_sum = [](const Dependence& each) {
      return each.kind == Kind::Sum || each.is_free();
    };
    if (op == Op::Max) {
      const bool grows = (a.is_peak(0) && b.is_free()) || (b.is_peak(0) && a.is_free());
      return grows && !std::exchange(grown_, true) ? Dependence{Kind::Sum, {0, 1}, true}
                                                   : unknown();
    }
    if (op == Op::Add && is_sum(a) && is_sum(b))
      return {Kind::Sum, both, a.bare && b.bare && a.kind == b.kind};
    if (a.kind != Kind::Power || b.kind != Kind::Power || (a.carried && b.carried))
      return unknown();
    const Buffer& carried = a.carried ? a.carried : b.carried;
    if (op == Op::Add && a.peaks == b.peaks) return {Kind::Power, a.peaks, false, carried};
    if (op != Op::Mul || (carried && !(a.carried ? b.bare : a.bare))) return unknown();
    return {Kind::Power, both, a.bare && b.bare, carried};
  }

  /// The first power of two in the trip gives the rate.
  Dependence power_of(const Dependence& exponent) {
    if (exponent.kind != Kind::Sum) return unknown();
    if (rate == 0) rate = -exponent.peaks[1];
    Dependence power{Kind::Power, {}, exponent.bare};
    for (size_t which = 0; which < 2; ++which) {
      power.peaks[which] = std::round(exponent.peaks[which] / rate);
      if (!(rate > 0) || std::abs(exponent.peaks[which] / rate - power.peaks[which]) > 1e-6)
        return unknown();
    }
    return power;
  }

  Dependence of(const Expr& expr, const Parallel& loop) {
    if (expr.op() == Op::Variable)
      return variables_.contains(expr) ? variables_[expr] : Dependence();
    std::vector<Dependence> args;
    for (const Expr& arg : expr->args) args.push_back(of(arg, loop));
    const bool free = std::ranges::all_of(args, &Dependence::is_free);
    if (expr.op() == Op::Load) {
      const Dependence held = of(expr->buffer);
      return free && (held.is_free() || is_own(expr, loop)) ? held : unknown();
    }
    if (free) return {};
    if (!expr.type().is_float()) return unknown();
    const auto number = [&](size_t arg) {
      return expr.arg(arg).op() == Op::Constant ? std::optional(expr.arg(arg)->value().as_double())
                                                : std::nullopt;
    };
    switch (expr.op()) {
      case Op::Cast:
        return args[0].kind == Kind::Power && !args[0].carried ? args[0] : unknown();
      case Op::Exp:
      case Op::Exp2:
        return power_of(scaled(args[0], expr.op() == Op::Exp ? std::numbers::log2e : 1));
      case Op::Sub:
        return args[1].kind == Kind::Sum || args[1].is_free()
                   ? combined(Op::Add, args[0], scaled(args[1], -1))
                   : unknown();
      case Op::Mul:
        for (size_t side = 0; side < 2; ++side) {
          if (args[side].kind == Kind::Sum && number(1 - side))
            return scaled(args[side], *number(1 - side));
        }
        break;
      case Op::Select:
        // Zero is any power.
        for (size_t side = 1; side < 3 && args[0].is_free(); ++side) {
          if (number(3 - side) == 0. && args[side].kind == Kind::Power && !args[side].carried)
            return {Kind::Power, args[side].peaks};
        }
        break;
      default:
        break;
    }
    return args.size() == 2 ? combined(expr.op(), args[0], args[1]) : unknown();
  }

  BufferMap<Dependence> tiles_;
  ExprMap<Dependence> variables_;
  bool grown_ = false;
};

}  // namespace

std::optional<RunningSoftmax> find_running_softmax(const Block& body, const BufferSet& carried) {
  for (const Buffer& peak : carried) {
    if (peak->rank() != 1) continue;
    // A first look tells the sums from the tiles that the peak does not reach.
    Trip glance(peak, {});
    for (const Stmt& stmt : body) glance.follow(stmt);
    RunningSoftmax found{peak};
    for (const Buffer& tile : carried) {
      if (tile != peak && !glance.of(tile).is_free()) found.sums.insert(tile);
    }
    Trip trip(peak, found.sums);
    for (const Stmt& stmt : body) trip.follow(stmt);
    const auto fits = [&](const Buffer& tile) {
      const Dependence after = trip.of(tile);
      if (tile != peak && !found.sums.contains(tile)) return after.is_free();
      return tile->type == kFloat32 && tile->scope != Scope::Local &&
             (tile == peak ? after.is_peak(1)
                           : after.kind == Kind::Power && after.carried == tile &&
                                 after.peaks == Peaks{0, -1});
    };
    found.rate = trip.rate;
    if (!found.sums.empty() && std::ranges::all_of(carried, fits)) return found;
  }
  return std::nullopt;
}

}  // namespace smalti::mesh
