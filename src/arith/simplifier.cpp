// The algebraic simplifier. Sums are kept in Linear form, and a digit of a mixed-radix number is
// kept as (x // a) % b, so that indices that pass through layouts come out short and comparable.
#include <algorithm>
#include <bit>
#include <numeric>

#include "arith/analyzer.h"
#include "arith/wrapping.h"

namespace smalti {
namespace {

/// The constant right operand of `expr` if its operator is `op` and that is positive, else 0.
int64_t step_of(const Expr& expr, Op op) {
  if (expr.op() != op || !expr.type().is_index()) return 0;
  const int64_t step = expr.arg(1).as_int().value_or(0);
  return step > 0 && step < (int64_t{1} << 31) ? step : 0;
}

/// sum = step × high + low.
struct Split {
  Linear high;
  Linear low;
};

Split split(const Linear& sum, int64_t step) {
  Split parts{Linear(floor_div(sum.constant(), step)), Linear(floor_mod(sum.constant(), step))};
  for (const auto& [atom, coefficient] : sum.terms()) {
    if (coefficient % step == 0) {
      parts.high = parts.high + Linear::term(atom, coefficient / step);
    } else {
      parts.low = parts.low + Linear::term(atom, coefficient);
    }
  }
  return parts;
}

/// The atom of a sum that is one atom plus a constant.
Expr sole_atom(const Linear& sum) {
  return sum.terms().size() == 1 && sum.terms()[0].coefficient == 1 ? sum.terms()[0].atom : Expr();
}

class Simplifier {
 public:
  explicit Simplifier(const Analyzer& analyzer) : analyzer_(analyzer) {}

  Expr run(const Expr& expr) const {
    if (expr.op() == Op::Constant) return expr;
    std::vector<Expr> args;
    args.reserve(expr->args.size());
    for (const Expr& arg : expr->args) {
      // A fragment's index says which thread holds the element, even where a branch fixes it.
      const bool names_holder = arg.op() == Op::Variable && expr->buffer &&
                                expr->buffer->scope == Scope::Fragment &&
                                analyzer_.bounds(arg).high > 0;
      args.push_back(names_holder ? arg : run(arg));
    }
    Expr node = with_args(expr, std::move(args));
    if (node.op() != expr.op() || node->buffer) return node;
    if (node.op() == Op::Select && same(node.arg(1), node.arg(2))) return node.arg(1);
    if (node.type().is_bool()) return condition(node);
    return node.type().is_index() ? cast(node.type(), index(node)) : node;
  }

 private:
  Expr index(const Expr& e) const {
    const DataType type = e.type();
    switch (e.op()) {
      case Op::Variable: {
        const Interval range = analyzer_.bounds(e);
        return range.is_finite() && range.low == range.high ? Expr(range.low) : e;
      }
      case Op::Cast:
        if (e.arg(0).op() == Op::Cast && e.arg(0).type() == kInt64 &&
            e.arg(0).arg(0).type() == type) {
          return e.arg(0).arg(0);
        }
        [[fallthrough]];
      case Op::Add:
      case Op::Sub:
      case Op::Mul:
      case Op::Neg:
        return join_digits(Linear::of(e), type).to_expr(type);
      case Op::Div:
      case Op::Mod:
        return division(e);
      case Op::TruncDiv:
      case Op::TruncMod:
        if (analyzer_.bounds(e.arg(0)).low < 0 || analyzer_.bounds(e.arg(1)).low < 0) return e;
        return run(e.op() == Op::TruncDiv ? e.arg(0) / e.arg(1) : e.arg(0) % e.arg(1));
      case Op::Min:
      case Op::Max: {
        const Linear gap = Linear::of(e.arg(1)) - Linear::of(e.arg(0));
        if (analyzer_.is_non_negative(gap)) return e.arg(e.op() == Op::Min ? 0 : 1);
        return analyzer_.is_non_negative(gap * -1) ? e.arg(e.op() == Op::Min ? 1 : 0) : e;
      }
      case Op::Abs:
        return analyzer_.bounds(e.arg(0)).low >= 0 ? e.arg(0) : e;
      case Op::ShiftLeft:
      case Op::ShiftRight:
      case Op::BitAnd:
        return bits_as_arithmetic(e);
      default:
        return e;
    }
  }

  /// Shifts and masks of a value that is plainly an index, which cannot have wrapped.
  Expr bits_as_arithmetic(const Expr& e) const {
    const int64_t right = e.arg(1).as_int().value_or(-1);
    constexpr int64_t kSmall = int64_t{1} << 30;
    if (right < 0 || right >= kSmall || e->reads_memory) return e;
    const Interval left = analyzer_.bounds(e.arg(0));
    if (!left.within(0, kSmall)) return e;
    if (e.op() == Op::BitAnd) return is_power_of_two(right + 1) ? run(e.arg(0) % (right + 1)) : e;
    if (right >= 30) return e;
    const int64_t scale = int64_t{1} << right;
    if (e.op() == Op::ShiftRight) return run(e.arg(0) / scale);
    return left.high * scale <= kSmall ? run(e.arg(0) * scale) : e;
  }

  Expr division(const Expr& e) const {
    const Linear numerator = Linear::of(e.arg(0));
    const bool wants_quotient = e.op() == Op::Div;
    if (const int64_t step = step_of(e, e.op())) {
      const DataType type = e.type();
      const Linear result =
          wants_quotient ? divide(numerator, step, type) : modulo(numerator, step, type);
      const auto divides_overflow = [&](const Term& term) {
        return may_divide_overflow(term.atom);
      };
      const bool spoils =
          std::ranges::any_of(result.terms(), divides_overflow) && fits(numerator, type, analyzer_);
      return spoils ? e : result.to_expr(type);
    }
    const bool below = analyzer_.is_non_negative(numerator) &&
                       analyzer_.is_non_negative(Linear::of(e.arg(1)) - numerator - Linear(1));
    if (!below) return e;
    return wants_quotient ? Expr(0) : e.arg(0);
  }

  /// Whether the atom divides a sum that may not fit, as (x + 4) // 8 does for any x.
  bool may_divide_overflow(const Expr& atom) const {
    if (atom.op() != Op::Div && atom.op() != Op::Mod) return false;
    const Expr& numerator = atom.arg(0);
    if (!is_ring_operation(numerator)) return may_divide_overflow(numerator);
    const bool keeps_low_bits = is_power_of_two(step_of(atom, Op::Mod));
    return !keeps_low_bits && !fits(Linear::of(numerator), atom.type(), analyzer_);
  }

  /// sum // step, where the bounds decide it.
  std::optional<int64_t> fixed_quotient(const Linear& sum, int64_t step) const {
    const Interval range = analyzer_.bounds(sum);
    if (!range.is_finite() || floor_div(range.low, step) != floor_div(range.high, step)) return {};
    return floor_div(range.low, step);
  }

  /// The largest proper factor f of `step` with sum = f × high + low and 0 <= low < f, or 1.
  int64_t inner_factor(const Linear& sum, int64_t step, Split& parts) const {
    int64_t best = 1;
    for (const Term& term : sum.terms()) {
      const int64_t factor = std::gcd(step, term.coefficient % step);
      if (factor <= best || factor == step) continue;
      const Split trial = split(sum, factor);
      if (const auto carry = fixed_quotient(trial.low, factor)) {
        best = factor;
        parts = {trial.high + Linear(*carry), trial.low - Linear(*carry * factor)};
      }
    }
    return best;
  }

  Linear divide(const Linear& sum, int64_t step, DataType type) const {
    const auto [high, low] = split(sum, step);
    if (const auto fixed = fixed_quotient(low, step)) return high + Linear(*fixed);
    Split parts;
    if (const int64_t factor = inner_factor(low, step, parts); factor > 1) {
      return high + divide(parts.high, step / factor, type);
    }
    if (const Expr atom = sole_atom(low); atom.defined()) {
      if (const int64_t inner = step_of(atom, Op::Div); inner > 0 && inner * step < (1 << 30)) {
        const Linear numerator = Linear::of(atom.arg(0)) + Linear(low.constant() * inner);
        return high + divide(numerator, inner * step, type);
      }
      const int64_t period = step_of(atom, Op::Mod);
      if (period > 0 && period % step == 0 && low.constant() == 0) {
        return high + modulo(divide(Linear::of(atom.arg(0)), step, type), period / step, type);
      }
    }
    return high + Linear::of(narrowest(low, type) / step);
  }

  Linear modulo(const Linear& sum, int64_t step, DataType type) const {
    Linear low(floor_mod(sum.constant(), step));
    for (const auto& [atom, coefficient] : sum.terms()) {
      if ((coefficient % step) * (analyzer_.divisor(atom) % step) % step != 0) {
        low = low + Linear::term(atom, coefficient);
      }
    }
    if (const auto fixed = fixed_quotient(low, step)) return low - Linear(*fixed * step);
    Split parts;
    if (const int64_t factor = inner_factor(low, step, parts); factor > 1) {
      return modulo(parts.high, step / factor, type) * factor + parts.low;
    }
    if (const Expr atom = sole_atom(low); atom.defined()) {
      if (const int64_t period = step_of(atom, Op::Mod); period > 0 && period % step == 0) {
        return modulo(Linear::of(atom.arg(0)) + Linear(low.constant()), step, type);
      }
    }
    return Linear::of(narrowest(low, type) % step);
  }

  /// The sum in 32 bits where it fits, since a 64-bit division is slow.
  Expr narrowest(const Linear& sum, DataType type) const {
    constexpr int64_t kSmall = int64_t{1} << 30;
    const Expr atom = sole_atom(sum);
    if (atom.defined() && atom.type() == kInt32 && sum.constant() == 0) return atom;
    return sum.to_expr(type == kInt64 && !analyzer_.bounds(sum).within(0, kSmall) ? kInt64
                                                                                  : kInt32);
  }

  /// Joins neighbouring digits: x % m + (x // m % n) × m becomes x % (m × n).
  Linear join_digits(Linear sum, DataType type) const {
    for (size_t rounds = sum.terms().size(); rounds > 1; --rounds) {
      const auto joined = join_one_pair(sum, type);
      if (!joined) break;
      sum = *joined;
    }
    return sum;
  }

  std::optional<Linear> join_one_pair(const Linear& sum, DataType type) const {
    for (const Term& low : sum.terms()) {
      const int64_t period = step_of(low.atom, Op::Mod);
      if (period == 0) continue;
      for (const Term& high : sum.terms()) {
        if (high.coefficient % period != 0 || high.coefficient / period != low.coefficient)
          continue;
        const int64_t outer = step_of(high.atom, Op::Mod);
        const Expr& quotient = outer > 0 ? high.atom.arg(0) : high.atom;
        if (quotient.op() != Op::Div || period * outer >= (1 << 30)) continue;
        const Linear number = Linear::of(low.atom.arg(0));
        const Linear gap = divide(number, period, type) - Linear::term(quotient);
        if (!gap.is_constant() || gap.constant() != 0) continue;
        const Linear whole = outer > 0 ? modulo(number, period * outer, type) : number;
        return sum - Linear::term(low.atom, low.coefficient) -
               Linear::term(high.atom, high.coefficient) + whole * low.coefficient;
      }
    }
    return std::nullopt;
  }

  Expr condition(const Expr& e) const {
    if ((e.op() == Op::And || e.op() == Op::Or) && same(e.arg(0), e.arg(1))) return e.arg(0);
    if (e.op() == Op::Not && is_index_comparison(e.arg(0))) {
      const Expr& a = e.arg(0).arg(0);
      const Expr& b = e.arg(0).arg(1);
      switch (e.arg(0).op()) {
        case Op::Eq:
          return ne(a, b);
        case Op::Ne:
          return eq(a, b);
        case Op::Lt:
          return b <= a;
        default:
          return b < a;
      }
    }
    if (!is_index_comparison(e)) return e;
    const Linear left = Linear::of(e.arg(0));
    const Linear right = Linear::of(e.arg(1));
    const Linear slack = right - left - Linear(e.op() == Op::Lt ? 1 : 0);
    const bool holds = analyzer_.is_non_negative(slack) || holds_by_cases(slack);
    const bool fails = !holds && analyzer_.is_non_negative(slack * -1 - Linear(1));
    if (e.op() == Op::Eq || e.op() == Op::Ne) {
      if (holds && analyzer_.is_non_negative(slack * -1)) return bool_constant(e.op() == Op::Eq);
      const bool differ = fails || analyzer_.is_non_negative(slack - Linear(1));
      return differ ? bool_constant(e.op() == Op::Ne) : e;
    }
    if (holds || fails) return bool_constant(holds);
    const Linear coarse = without_idle_terms(slack);
    const bool shorter = coarse.terms().size() < left.terms().size() + right.terms().size();
    if (!shorter) return e;
    Expr moved = non_negative(coarse, e.arg(0).type());
    return sides_fit(moved) || !sides_fit(e) ? moved : e;
  }

  bool sides_fit(const Expr& comparison) const {
    return std::ranges::all_of(comparison->args, [&](const Expr& side) {
      return fits(Linear::of(side), side.type(), analyzer_);
    });
  }

  /// Whether `sum` >= 0, where it takes one min from another: min(a, b) - min(c, d) >= 0 if each of
  /// a and b is at least one of c and d.
  bool holds_by_cases(const Linear& sum) const {
    const auto is_min = [&](int64_t sign) {
      return std::ranges::find_if(sum.terms(), [&](const Term& term) {
        return term.atom.op() == Op::Min && term.coefficient == sign;
      });
    };
    const auto added = is_min(1);
    const auto taken = is_min(-1);
    if (added == sum.terms().end() || taken == sum.terms().end()) return false;
    const Linear rest = sum - Linear::term(added->atom) + Linear::term(taken->atom);
    return std::ranges::all_of(added->atom->args, [&](const Expr& high) {
      return std::ranges::any_of(taken->atom->args, [&](const Expr& low) {
        return analyzer_.is_non_negative(rest + Linear::of(high) - Linear::of(low));
      });
    });
  }

  static bool is_index_comparison(const Expr& e) {
    return e.op() >= Op::Eq && e.op() <= Op::Le && e.arg(0).type().is_index();
  }

  /// Drops the terms that are too small to change the sign: 8 × a - b >= 0 with 0 <= b < 8 and a
  /// multiple of 8 to spare is decided by `a` alone. This frees a guard from a vector's lanes.
  Linear without_idle_terms(const Linear& sum) const {
    std::vector<int64_t> steps;
    steps.reserve(sum.terms().size() + 1);
    for (const Term& term : sum.terms()) {
      const bool small = term.coefficient > -(1 << 30) && term.coefficient < (1 << 30);
      steps.push_back(small ? std::abs(term.coefficient) * analyzer_.divisor(term.atom) : 1);
    }
    Linear best = sum;
    for (const int64_t candidate : steps) {
      // The constant may be a multiple of less than the candidate, so try its halves too.
      for (int64_t step = candidate; step > 1; step = step % 2 == 0 ? step / 2 : 1) {
        Linear fine(sum.constant());
        for (size_t i = 0; i < steps.size(); ++i) {
          const Term& term = sum.terms()[i];
          if (steps[i] % step != 0) fine = fine + Linear::term(term.atom, term.coefficient);
        }
        if (sum.terms().size() - fine.terms().size() >= best.terms().size()) break;
        if (const auto fixed = fixed_quotient(fine, step)) {
          best = sum - fine + Linear(*fixed * step);
          break;
        }
      }
    }
    return best;
  }

  /// sum >= 0, with no negative term on either side.
  static Expr non_negative(const Linear& sum, DataType type) {
    Linear positive;
    for (const Term& term : sum.terms()) {
      if (term.coefficient > 0) positive = positive + Linear::term(term.atom, term.coefficient);
    }
    const Linear negative = positive - sum + Linear(sum.constant());
    if (sum.constant() >= 0) {
      return negative.to_expr(type) <= (positive + Linear(sum.constant())).to_expr(type);
    }
    return (negative - Linear(sum.constant() + 1)).to_expr(type) < positive.to_expr(type);
  }

  const Analyzer& analyzer_;
};

}  // namespace

Expr Analyzer::simplify(const Expr& expr) const { return Simplifier(*this).run(expr); }

}  // namespace smalti
