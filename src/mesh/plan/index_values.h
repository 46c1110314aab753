// The values of index expressions, once their variables have values.
#pragma once

#include <array>
#include <vector>

#include "arith/wrapping.h"
#include "ir/error.h"
#include "mesh/compute/tables.h"

namespace smalti::mesh {

class IndexValues {
 public:
  IndexValues() = default;
  /// Lookups give the tables' examples.
  explicit IndexValues(const Tables& tables) : tables_(&tables) {}

  void set(const Expr& variable, int64_t value) {
    set(variable, Scalar::from_int(variable.type(), value));
  }

  void set(const Expr& variable, Scalar value) {
    for (auto& [serial, held] : values_) {
      if (serial != variable->bits) continue;
      held = value;
      return;
    }
    values_.emplace_back(variable->bits, value);
  }

  /// `expr` reads no memory.
  Scalar scalar(const Expr& expr) const {
    if (expr.op() == Op::Constant) return expr->value();
    if (expr.op() == Op::Variable) {
      for (const auto& [serial, held] : values_) {
        if (serial == expr->bits) return held;
      }
      internal_error(expr->name + " has no value on a core");
    }
    if (const int table = tables_ != nullptr ? tables_->looked_up(expr) : -1; table >= 0) {
      const std::vector<int32_t>& words = (*tables_)[table].example;
      const int64_t index = (*this)(expr.arg(1));
      return Scalar::from_int(kInt32, index >= 0 && index < std::ssize(words) ? words[index] : 0);
    }
    if (expr.op() == Op::Select) return scalar(expr.arg((*this)(expr.arg(0)) != 0 ? 1 : 2));
    std::array<Scalar, 3> arguments;
    for (size_t i = 0; i < expr->args.size(); ++i) arguments[i] = scalar(expr.arg(i));
    return evaluate(expr.op(), expr.type(), std::span(arguments.data(), expr->args.size()));
  }

  int64_t operator()(const Expr& expr) const { return scalar(expr).as_int(); }

  /// As the index of a tensor, whose sums and products do not wrap at 32 bits.
  int64_t position(const Expr& expr) const {
    if (expr.op() == Op::Select) return position(expr.arg((*this)(expr.arg(0)) != 0 ? 1 : 2));
    if (!is_ring_operation(expr)) return (*this)(expr);
    std::array<Scalar, 2> arguments;
    for (size_t i = 0; i < expr->args.size(); ++i)
      arguments.at(i) = Scalar::from_int(kInt64, position(expr.arg(i)));
    return evaluate(expr.op(), kInt64, std::span(arguments.data(), expr->args.size())).as_int();
  }

 private:
  const Tables* tables_ = nullptr;
  std::vector<std::pair<uint64_t, Scalar>> values_;
};

}  // namespace smalti::mesh
