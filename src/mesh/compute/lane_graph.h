// What the vector unit computes for 32 elements, as a graph of its instructions. Every value is a
// float32, or the bits of one. NaNs get no care.
#pragma once

#include <array>

#include "arch/instruction.h"
#include "mesh/compute/square_op.h"

namespace smalti::mesh {

/// Thrown for what the vector unit has no instructions for.
struct NoLanes {
  std::string what;
};

struct LaneNode {
  enum class Kind : uint8_t {
    Fixed,        ///< The constant register `number`.
    Constant,     ///< The bits `number`.
    Uniform,      ///< The routine's argument `number`.
    Offset,       ///< The integer row, or if `number` is 1 the column, at which the vector starts.
    Input,        ///< The vector that is `number` rows on from this one.
    Instruction,  ///< With `number` for its immediate.
    Select,       ///< d, or c where the test `number` of a holds.
  };

  Kind kind = Kind::Instruction;
  int64_t number = 0;
  const Instruction* entry = nullptr;
  /// The operands a, b and c, and what d holds beforehand; or -1.
  std::array<int, 4> args{-1, -1, -1, -1};
  bool varies = false;    ///< From vector to vector.
  bool per_lane = false;  ///< From lane to lane.
  int depth = 0;
};

class LaneGraph {
 public:
  /// How many terms a power of two has: its relative errors are 3e-3, 1e-4 and 2e-7.
  enum class Exp2 : uint8_t { Quadratic, Cubic, Quintic };

  /// The rows of a register.
  static constexpr int kRows = 64;

  /// `row` and `column` count the operation's squares. Feed f is in register `f * stride`.
  LaneGraph(const SquareOp& op, Expr row, Expr column, int stride);

  int value(const Expr& expr, Exp2 exp2);
  int input(int rows);
  /// What a Gather but the ones that go down makes of the first register.
  int gathered(Gather gather, Op merge);

  std::vector<LaneNode> nodes;
  std::vector<Expr> uniforms;  ///< Integers, conditions and float32 parameters.

 private:
  /// How SFPSETCC tests the bits of a value.
  enum Sign : uint8_t { kNegative = 0, kNotZero = 2, kNotNegative = 4, kZero = 6 };
  struct Test {
    int value = 0;
    Sign sign = kNotZero;
  };

  int add_node(LaneNode node);
  int issue(const char* name, int c, int d = -1, int64_t immediate = 0);
  int bits(uint32_t word);
  int number(double value);
  std::optional<float> known(int node) const;
  int uniform(const Expr& expr);
  int lane_place(bool is_column);
  int mad(int a, int b, int c);
  int add(int a, int b);
  int multiply(int a, int b);
  int negate(int a);
  int merged(Op merge, int a, int b);
  int choose(Test test, int if_true, int if_false);
  int polynomial(int x, std::initializer_list<double> coefficients);
  Test exponent_is(int x, int exponent, Sign sign = kZero);

  int of(const Expr& expr);
  int compute(const Expr& expr);
  Test test(const Expr& condition);
  Test compare_integers(const Expr& comparison);
  Test compare_floats(const Expr& comparison);

  int exp2(int x, double scale);
  int log2(int x);
  int erf(int x);
  int reciprocal(int x);
  int rsqrt(int x);

  const SquareOp& op_;
  Expr row_;
  Expr column_;
  int stride_;
  Exp2 exp2_ = Exp2::Quintic;
  ExprMap<int> values_;
  std::map<std::tuple<LaneNode::Kind, int64_t, const Instruction*, std::array<int, 4>>, int> made_;
};

/// The entry "tensix.`name`".
const Instruction& tensix(const std::string& name);

}  // namespace smalti::mesh
