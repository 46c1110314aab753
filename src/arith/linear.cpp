#include "arith/linear.h"

#include <algorithm>

#include "ir/walk.h"

namespace smalti {
namespace {

/// Larger constants stay atoms, so that adding two constants cannot overflow.
constexpr int64_t kLargestConstant = int64_t{1} << 56;

int64_t wrapping_sum(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}

int64_t wrapping_product(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
}

}  // namespace

Linear Linear::term(const Expr& atom, int64_t coefficient) {
  Linear sum;
  if (coefficient != 0) sum.terms_.push_back({atom, coefficient});
  return sum;
}

Linear Linear::of(const Expr& expr) {
  if (!expr.type().is_index()) return term(expr);
  switch (expr.op()) {
    case Op::Constant: {
      const int64_t value = expr->value().as_int();
      return value > -kLargestConstant && value < kLargestConstant ? Linear(value) : term(expr);
    }
    case Op::Add:
      return of(expr.arg(0)) + of(expr.arg(1));
    case Op::Sub:
      return of(expr.arg(0)) - of(expr.arg(1));
    case Op::Neg:
      return of(expr.arg(0)) * -1;
    case Op::Mul: {
      const Linear left = of(expr.arg(0));
      const Linear right = of(expr.arg(1));
      if (right.is_constant()) return left * right.constant_;
      return left.is_constant() ? right * left.constant_ : term(expr);
    }
    case Op::Cast:
      return expr.arg(0).type() == kInt32 ? of(expr.arg(0)) : term(expr);
    default:
      return term(expr);
  }
}

int64_t Linear::coefficient(const Expr& atom) const {
  for (const Term& each : terms_) {
    if (same(each.atom, atom)) return each.coefficient;
  }
  return 0;
}

Expr Linear::to_expr(DataType type) const {
  for (const Term& each : terms_) {
    if (each.atom.type() != kInt32) type = common_type(type, each.atom.type());
  }
  std::vector<Term> ordered = terms_;
  std::stable_sort(ordered.begin(), ordered.end(),
                   [](const Term& a, const Term& b) { return a.coefficient > b.coefficient; });
  const bool constant_leads = ordered.empty() || ordered[0].coefficient < 0;
  Expr sum = cast(common_type(type, Expr(constant_).type()), constant_leads ? constant_ : 0);
  for (const auto& [atom, coefficient] : ordered) {
    const Expr value = cast(type, atom);
    sum = coefficient < 0 ? sum - value * wrapping_product(coefficient, -1)
                          : sum + value * coefficient;
  }
  if (constant_leads) return sum;
  return constant_ < 0 ? sum - wrapping_product(constant_, -1) : sum + constant_;
}

Linear Linear::operator+(const Linear& other) const {
  Linear sum(wrapping_sum(constant_, other.constant_));
  sum.terms_.reserve(terms_.size() + other.terms_.size());
  auto left = terms_.begin();
  auto right = other.terms_.begin();
  while (left != terms_.end() && right != other.terms_.end()) {
    const int order = compare(left->atom, right->atom);
    if (order != 0) {
      sum.terms_.push_back(order < 0 ? *left++ : *right++);
      continue;
    }
    const int64_t coefficient = wrapping_sum(left->coefficient, right->coefficient);
    if (coefficient != 0) sum.terms_.push_back({left->atom, coefficient});
    ++left;
    ++right;
  }
  sum.terms_.insert(sum.terms_.end(), left, terms_.end());
  sum.terms_.insert(sum.terms_.end(), right, other.terms_.end());
  return sum;
}

Linear Linear::operator*(int64_t factor) const {
  Linear sum(wrapping_product(constant_, factor));
  for (const Term& each : terms_) {
    const int64_t coefficient = wrapping_product(each.coefficient, factor);
    if (coefficient != 0) sum.terms_.push_back({each.atom, coefficient});
  }
  return sum;
}

std::optional<int64_t> slope(const Expr& expr, const Expr& variable) {
  const Linear sum = Linear::of(expr);
  for (const Term& each : sum.terms()) {
    if (each.atom.op() != Op::Variable && uses(each.atom, variable)) return std::nullopt;
  }
  return sum.coefficient(variable);
}

Expr widen(const Expr& expr) {
  if (expr.type() != kInt32) return cast(kInt64, expr);
  if (expr.op() == Op::Select) return select(expr.arg(0), widen(expr.arg(1)), widen(expr.arg(2)));
  if (expr.op() < Op::Add || expr.op() > Op::Abs) return cast(kInt64, expr);
  std::vector<Expr> args;
  args.reserve(expr->args.size());
  for (const Expr& arg : expr->args) args.push_back(widen(arg));
  return smalti::apply(expr.op(), std::move(args));
}

}  // namespace smalti
