// The operators of expressions.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace smalti {

/// `evaluate` in scalar.h defines what each computes.
enum class Op : uint8_t {
  // Leaves and memory.
  Constant,
  Variable,
  Load,     ///< The value of a buffer's element; the arguments are its indices.
  Address,  ///< The element itself: a store's target, a tile's origin, an instruction's operand.
  // Conversions and choice.
  Cast,
  Reinterpret,
  Select,  ///< Evaluates only the side that it chooses.
  // Arithmetic.
  Add,
  Sub,
  Mul,
  Div,       ///< True division of floats, floor division of integers.
  Mod,       ///< Has the sign of the divisor, as in Python.
  TruncDiv,  ///< Integers only.
  TruncMod,  ///< Has the sign of the dividend, as in C.
  Min,       ///< Of a NaN and a number, the number.
  Max,
  Neg,
  Abs,
  // Bits.
  BitAnd,
  BitOr,
  BitXor,
  BitNot,
  ShiftLeft,
  ShiftRight,
  Popcount,
  LeadingZeros,
  // Conditions.
  Eq,
  Ne,
  Lt,
  Le,
  And,  ///< Evaluates its right side only if it must; so does Or.
  Or,
  Not,
  IsNan,
  IsInf,
  // Functions of floats.
  Exp,
  Exp2,
  Exp10,
  Expm1,
  Log,
  Log2,
  Log10,
  Log1p,
  Sqrt,
  Rsqrt,
  Sin,
  Cos,
  Tan,
  Asin,
  Acos,
  Atan,
  Sinh,
  Cosh,
  Tanh,
  Erf,
  Floor,
  Ceil,
  Trunc,
  Round,      ///< Halves go away from zero.
  RoundEven,  ///< Halves go to the even neighbour.
  Pow,  ///< Also of integers, where a negative power is truncated: to 0, unless the base is ±1.
  Atan2,
  CopySign,
  Fma,
};

/// Lower case; for a function of floats, its name in C's <math.h> ("exp2", "rint").
std::string_view op_name(Op op);
std::optional<Op> parse_op(std::string_view name);
/// The number of arguments, for an operator that computes a value from them.
int op_arity(Op op);

constexpr bool is_float_function(Op op) { return op >= Op::Exp; }
/// About how many plain operations one of those, or a division, takes on a GPU.
inline constexpr int kFunctionWeight = 8;
/// Whether the first argument decides which of the others are evaluated.
constexpr bool is_lazy(Op op) { return op == Op::Select || op == Op::And || op == Op::Or; }
constexpr bool gives_bool(Op op) { return op >= Op::Eq && op <= Op::IsInf; }

}  // namespace smalti
