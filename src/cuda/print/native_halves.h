// Arithmetic that the IR states in float32 between two roundings, and that one instruction on
// 16-bit floats does with the same result.
#pragma once

#include <algorithm>

#include "ir/expr.h"

namespace smalti::cuda {

/// Whether a float32 value is always one that `type` can hold.
inline bool is_exact_in(DataType type, const Expr& value) {
  const Op op = value.op();
  if (op == Op::Cast) return value.arg(0).type() == type;
  if (op == Op::Constant) return same(cast(kFloat32, cast(type, value)), value);
  return (op == Op::Abs || op == Op::Neg || op == Op::Min || op == Op::Max) &&
         std::ranges::all_of(value->args, [&](const Expr& arg) { return is_exact_in(type, arg); });
}

/// Whether rounding a float32 value to `type` needs no float32.
inline bool is_native_in(DataType type, const Expr& value) {
  const Op op = value.op();
  if ((type != kFloat16 && type != kBFloat16) || value.type() != kFloat32) return false;
  if (op != Op::Add && op != Op::Sub && op != Op::Mul) return is_exact_in(type, value);
  return std::ranges::all_of(value->args, [&](const Expr& arg) { return is_exact_in(type, arg); });
}

}  // namespace smalti::cuda
