#include "cuda/threads/define_integers.h"

#include "arith/wrapping.h"
#include "ir/walk.h"

namespace smalti::cuda {
namespace {

DataType unsigned_like(const Expr& expr) { return DataType::unsigned_integer(expr.type().bits); }

/// The bits of an index, by arithmetic that is defined when it overflows.
Expr as_unsigned(const Expr& expr) {
  const DataType type = unsigned_like(expr);
  if (expr.op() == Op::Abs) {
    const Expr bits = as_unsigned(expr.arg(0));
    return select(expr.arg(0) < 0, -bits, bits);
  }
  if (!is_ring_operation(expr)) {
    const bool is_back = expr.op() == Op::Cast && expr.arg(0).type() == type;
    return is_back ? expr.arg(0) : cast(type, expr);
  }
  std::vector<Expr> args;
  args.reserve(expr->args.size());
  for (const Expr& arg : expr->args) args.push_back(as_unsigned(arg));
  return smalti::apply(expr.op(), std::move(args));
}

/// `cvt` turns NaN into zero only where neither type has 64 bits.
bool loses_nan(const Expr& expr) {
  return expr.op() == Op::Cast && expr.type().is_integer() && expr.arg(0).type().is_float() &&
         (expr.type().bits == 64 || expr.arg(0).type().bits == 64);
}

/// A division of 64 bits by 32, whose special cases are told apart in 32 bits.
Expr by_word(Op op, const Expr& a, const Expr& word) {
  if (op <= Op::Mod) {
    // The printer has a short form for these, and it takes the least integer.
    return apply(op, {op == Op::Div ? a * cast(kInt64, ne(word, 0)) : a,
                      cast(kInt64, word + cast(kInt32, eq(word, 0)))});
  }
  // Dividing by 0 or by -1 is multiplying by it.
  const Expr is_factor = cast(kUInt32, word) + 1 < 2;
  const Expr one = int_constant(kInt32, 1);
  const Expr result = apply(op, {a, cast(kInt64, select(is_factor, one, word))});
  if (op == Op::TruncMod) return result;
  const DataType bits = unsigned_like(a);
  return cast(kInt64, cast(bits, result) * cast(bits, select(is_factor, word, one)));
}

class Definer {
 public:
  explicit Definer(const Analyzer& analyzer) : analyzer_(analyzer) {}

  /// `may_wrap` is whether the result's low bits are all that counts.
  Expr defined(const Expr& expr, bool may_wrap) const {
    if (expr->args.empty()) return expr;
    const bool narrows = expr.op() == Op::Cast && expr.type().is_integer() &&
                         expr.type().bits <= expr.arg(0).type().bits;
    std::vector<Expr> args;
    args.reserve(expr->args.size());
    for (const Expr& arg : expr->args) args.push_back(defined(arg, narrows));
    Expr result = with_args(expr, std::move(args));
    if (result.op() != expr.op()) return result;
    if (may_wrap && may_overflow(expr)) return cast(expr.type(), as_unsigned(result));
    if (loses_nan(result)) {
      return select(apply(Op::IsNan, {result.arg(0)}), int_constant(expr.type(), 0), result);
    }
    const bool divides = expr.op() >= Op::Div && expr.op() <= Op::TruncMod;
    return divides && expr.type().is_integer() ? division(expr, result) : result;
  }

 private:
  bool may_overflow(const Expr& expr) const {
    if (expr.op() == Op::Abs && expr.type().is_index())
      return analyzer_.bounds(expr.arg(0)).low <= Interval::of(expr.type()).low;
    return is_ring_operation(expr) && !fits(Linear::of(expr), expr.type(), analyzer_);
  }

  /// `given` is the form that the analysis understands.
  Expr division(const Expr& given, const Expr& expr) const {
    const Op op = expr.op();
    const DataType type = expr.type();
    Expr a = expr.arg(0);
    Expr b = expr.arg(1);
    if (is_power_of_two(b.as_int().value_or(0))) return expr;
    const Interval dividend = analyzer_.bounds(given.arg(0));
    const Interval divisor = analyzer_.bounds(given.arg(1));
    const Expr zero = int_constant(type, 0);
    const bool is_quotient = op == Op::Div || op == Op::TruncDiv;
    if (type == kInt64 && b.op() == Op::Cast && b.arg(0).type() == kInt32 && dividend.low < 0 &&
        (op <= Op::Mod || divisor.low <= 0))
      return by_word(op, a, b.arg(0));
    if (divisor.low <= 0 && divisor.high >= 0 && !is_positive(given.arg(1))) {
      // No branch may stand around the division, or NVRTC leaves it inside loops.
      if (is_quotient) a = a * cast(type, ne(b, zero));
      b = divisor.low == 0 ? maximum(b, int_constant(type, 1)) : b + cast(type, eq(b, zero));
    }
    if (type.is_index() && dividend.low >= 0 && divisor.low >= 0) {
      const DataType bits = unsigned_like(expr);
      return cast(type, apply(op, {cast(bits, a), cast(bits, b)}));
    }
    if (!type.is_index() || dividend.low > Interval::of(type).low || divisor.low >= 0)
      return with_args(expr, {a, b});
    // The least integer has no opposite, so the sign moves to the dividend, which wraps.
    const DataType bits = unsigned_like(expr);
    const Expr sign = int_constant(type, 1) - cast(type, eq(b, -1)) * int_constant(type, 2);
    return with_args(expr, {cast(type, cast(bits, a) * cast(bits, sign)), b * sign});
  }

  bool is_positive(const Expr& expr) const {
    return analyzer_.is_non_negative(Linear::of(expr) - Linear(1));
  }

  const Analyzer& analyzer_;
};

}  // namespace

Stmt define_integers(const Stmt& stmt, const Analyzer& analyzer) {
  const bool stores = stmt.kind() == StmtKind::Store || stmt.kind() == StmtKind::Atomic;
  return map_exprs(stmt, [&](const Expr& expr) { return Definer(analyzer).defined(expr, stores); });
}

}  // namespace smalti::cuda
