// What one thread of a GPU computes with, outside the tensor cores. Intervals are for a whole warp.
//
// A product's spelling, where it has one, names the Compute entry that does it on words of factors.
#include <array>

#include "arch/instruction.h"

namespace smalti {
namespace {

Expr single(double value) { return float_constant(kFloat32, value); }

/// 2ˣ as 2ⁿ⁻¹ × p(x − n), where n is the nearest integer. A NaN stays one, results below 2e-38 are
/// zero, and halving the power lets n be 128.
template <size_t Terms>
Expr power_of_two(const Expr& argument, const std::array<double, Terms>& highest_first) {
  // Adding this rounds to an integer, and leaves that plus 126 in the low bits.
  const Expr rounder = single(0x1.8p23 + 126);
  Expr x = select(argument < single(-126), single(-126), argument);
  x = select(x > single(129), single(129), x);
  const Expr rounded = x + rounder;
  const Expr fraction = x - (rounded - rounder);
  Expr polynomial;
  for (const double term : highest_first) {
    polynomial =
        polynomial.defined() ? apply(Op::Fma, {polynomial, fraction, single(term)}) : single(term);
  }
  return polynomial *
         reinterpret(kFloat32, reinterpret(kUInt32, rounded) << int_constant(kUInt32, 23));
}

Instruction exponential(std::string name, std::string unit, double interval) {
  const Operand values{.type = kFloat32, .map = {Shape{1}}};
  return {.name = std::move(name),
          .meaning = Meaning::Function,
          .feature = "sm_80",
          .space = {1},
          .operands = {values, values},
          .unit = std::move(unit),
          .interval = interval,
          .function = Op::Exp2};
}

Instruction polynomial(const std::string& name, double degree, Expr (*expansion)(const Expr&)) {
  Instruction entry = exponential(name, "fma", degree + 4);
  entry.other_units = {{"issue", degree + 7}};
  entry.approximate = true;
  entry.expansion = expansion;
  return entry;
}

Instruction product(const std::string& name, DataType sum, DataType factor, double interval,
                    std::string words = "") {
  const Shape m{1, 0, 0};
  const Shape n{0, 1, 0};
  const Shape k{0, 0, 1};
  return {.name = name,
          .meaning = Meaning::Function,
          .feature = "sm_80",
          .space = {1, 1, sum.bits / factor.bits},
          .operands = {{.type = sum, .map = {m, n}},
                       {.type = factor, .map = {m, k}},
                       {.type = factor, .map = {k, n}}},
          .approximate = factor.is_narrow_float(),  // It sums in that type.
          .unit = "fma",
          .interval = interval,
          .spelling = std::move(words),
          .function = Op::Fma};
}

}  // namespace

std::vector<Instruction> gpu_scalar_instructions() {
  return {
      exponential("ex2", "special", 8),
      polynomial("exp2.quintic", 5,
                 [](const Expr& x) {
                   return power_of_two<6>(
                       x, {.00265294546, .0193430256, .111014675, .480444842, 1.38629396, 2});
                 }),
      polynomial("exp2.cubic", 3,
                 [](const Expr& x) {
                   return power_of_two<4>(x, {.110017903, .484422028, 1.3865658, 2});
                 }),
      product("ffma", kFloat32, kFloat32, 1),
      product("dfma", kFloat64, kFloat64, 2),
      product("imad", kInt32, kInt32, 2),
      product("hfma2.float16", kFloat32, kFloat16, 1, "fma.float16x2"),
      product("hfma2.bfloat16", kFloat32, kBFloat16, 1, "fma.bfloat16x2"),
      product("dp4a", kInt32, kInt8, 2, "dot.int8x4"),
  };
}

}  // namespace smalti
