// An index expression as a sum: constant + Σ coefficient × atom.
#pragma once

#include <optional>
#include <vector>

#include "ir/expr.h"

namespace smalti {

struct Term {
  Expr atom;  ///< Anything but a sum, a constant, or a product with a constant.
  int64_t coefficient = 0;
};

/// Terms are sorted by atom and have no zero coefficient, so equal sums have equal forms.
class Linear {
 public:
  explicit Linear(int64_t constant = 0) : constant_(constant) {}
  /// Sees through +, -, products with constants, and casts from int32 to int64.
  static Linear of(const Expr& expr);
  static Linear term(const Expr& atom, int64_t coefficient = 1);

  int64_t constant() const { return constant_; }
  const std::vector<Term>& terms() const { return terms_; }
  bool is_constant() const { return terms_.empty(); }
  /// Zero if the sum lacks the atom.
  int64_t coefficient(const Expr& atom) const;
  Expr to_expr(DataType type = kInt32) const;

  Linear operator+(const Linear& other) const;
  Linear operator-(const Linear& other) const { return *this + other * -1; }
  Linear operator*(int64_t factor) const;

 private:
  int64_t constant_;
  std::vector<Term> terms_;
};

/// How much `expr` grows when `variable` grows by one, if that is a constant. Simplify first.
std::optional<int64_t> slope(const Expr& expr, const Expr& variable);

/// An int32 expression as an int64 one, with its arithmetic done in 64 bits too.
Expr widen(const Expr& expr);

}  // namespace smalti
