#include "mesh/compute/lane_graph.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <limits>
#include <numbers>
#include <utility>

#include "ir/walk.h"
#include "mesh/compute/whole_numbers.h"
#include "mesh/compute/wrapped_sums.h"

namespace smalti::mesh {
namespace {

using Kind = LaneNode::Kind;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr uint32_t kNan = 0x7fc00000;
/// The constant registers. The last holds twice each lane's number.
constexpr std::array<std::pair<int, float>, 3> kFixed{{{9, 0.F}, {10, 1.F}, {11, -1.F}}};
constexpr int kLaneNumbers = 15;

}  // namespace

const Instruction& tensix(const std::string& name) { return *instruction_named("tensix." + name); }

LaneGraph::LaneGraph(const SquareOp& op, Expr row, Expr column, int stride)
    : op_(op), row_(std::move(row)), column_(std::move(column)), stride_(stride) {}

// ---- Instructions.

int LaneGraph::add_node(LaneNode node) {
  const auto [found, is_new] =
      made_.try_emplace({node.kind, node.number, node.entry, node.args}, nodes.size());
  if (!is_new) return found->second;
  for (const int arg : node.args) {
    if (arg < 0) continue;
    node.varies = node.varies || nodes[arg].varies;
    node.per_lane = node.per_lane || nodes[arg].per_lane;
    node.depth = std::max(node.depth, nodes[arg].depth + 1);
  }
  nodes.push_back(node);
  return found->second;
}

int LaneGraph::issue(const char* name, int c, int d, int64_t immediate) {
  return add_node({Kind::Instruction, immediate, &tensix(name), {-1, -1, c, d}});
}

int LaneGraph::bits(uint32_t word) {
  for (const auto& [place, value] : kFixed) {
    if (word == std::bit_cast<uint32_t>(value)) return add_node({Kind::Fixed, place});
  }
  return add_node({Kind::Constant, word});
}

int LaneGraph::number(double value) {
  return bits(static_cast<uint32_t>(Scalar::from_double(kFloat32, value).bits));
}

std::optional<float> LaneGraph::known(int node) const {
  const LaneNode& held = nodes[node];
  if (held.kind == Kind::Constant) return std::bit_cast<float>(static_cast<uint32_t>(held.number));
  for (const auto& [place, value] : kFixed) {
    if (held.kind == Kind::Fixed && held.number == place) return value;
  }
  return std::nullopt;
}

int LaneGraph::input(int rows) {
  return add_node({.kind = Kind::Input, .number = rows, .varies = true, .per_lane = true});
}

int LaneGraph::uniform(const Expr& expr) {
  if (const auto constant = expr.as_int()) return number(real(*constant));
  uniforms.push_back(expr);
  return add_node({Kind::Uniform, std::ssize(uniforms) - 1});
}

/// An element's row or column in its square. A vector is four rows of eight even or odd columns.
int LaneGraph::lane_place(bool is_column) {
  const int lanes = add_node({.kind = Kind::Fixed, .number = kLaneNumbers, .per_lane = true});
  const int own = is_column ? issue("sfpand", lanes, bits(14)) : issue("sfpshft", -1, lanes, -4);
  const int first = add_node({.kind = Kind::Offset, .number = is_column ? 1 : 0, .varies = true});
  return issue("sfpcast", issue("sfpiadd", own, first));
}

int LaneGraph::mad(int a, int b, int c) {
  return add_node({Kind::Instruction, 0, &tensix("sfpmad"), {a, b, c, -1}});
}

int LaneGraph::multiply(int a, int b) {
  if (known(a)) std::swap(a, b);
  return known(b) == 1.F ? a : mad(a, b, number(0));
}

int LaneGraph::add(int a, int b) {
  for (int turn = 0; turn < 2; ++turn, std::swap(a, b)) {
    const LaneNode product = nodes[a];
    if (product.entry == &tensix("sfpmad") && known(product.args[2]) == 0.F)
      return mad(product.args[0], product.args[1], b);
  }
  return mad(a, number(1), b);
}

int LaneGraph::negate(int a) {
  if (const auto value = known(a)) return number(-*value);
  const LaneNode product = nodes[a];
  if (product.entry == &tensix("sfpmad") && known(product.args[2]) == 0.F && known(product.args[1]))
    return multiply(product.args[0], negate(product.args[1]));
  return multiply(a, number(-1));
}

int LaneGraph::merged(Op merge, int a, int b) {
  if (merge == Op::Add) return add(a, b);
  if (!nodes[a].varies) std::swap(a, b);
  return issue(merge == Op::Min ? "sfpswap.min" : "sfpswap.max", b, a);
}

int LaneGraph::choose(Test test, int if_true, int if_false) {
  // The value that is overwritten should be one that nothing else needs.
  if (nodes[if_true].varies && !nodes[if_false].varies) {
    std::swap(if_true, if_false);
    test.sign = static_cast<Sign>(test.sign ^ kNotNegative);
  }
  return add_node({Kind::Select, test.sign, nullptr, {test.value, -1, if_true, if_false}});
}

/// The highest power comes first.
int LaneGraph::polynomial(int x, std::initializer_list<double> coefficients) {
  int sum = -1;
  for (const double each : coefficients) sum = sum < 0 ? number(each) : mad(sum, x, number(each));
  return sum;
}

LaneGraph::Test LaneGraph::exponent_is(int x, int exponent, Sign sign) {
  const int held = issue("sfpexexp", x);
  return {exponent == 0 ? held : issue("sfpiadd.immediate", held, -1, -exponent), sign};
}

// ---- Functions.

/// Of `x` times `scale`.
int LaneGraph::exp2(int x, double scale) {
  const LaneNode product = nodes[x];
  if (exp2_ != Exp2::Quintic && product.entry == &tensix("sfpmad") &&
      known(product.args[2]) == 0.F && known(product.args[1])) {
    return exp2(product.args[0], scale * *known(product.args[1]));
  }
  if (exp2_ == Exp2::Quadratic) {
    // As an integer of 16 bits, which saturates, this is an exponent and 8 bits of a mantissa.
    const int fixed = mad(x, number(256 * scale), number(256 * 127));
    const int rough =
        issue("sfpshft", -1, issue("sfpstochrnd", merged(Op::Max, fixed, number(0))), 15);
    const int mantissa = issue("sfpsetexp", rough, -1, 127);
    return multiply(polynomial(mantissa, {0.33718944, -0.01674260, 0.68127791}),
                    issue("sfpsetman", rough));
  }
  // Adding this leaves the nearest whole number, plus the exponent's bias, in the lowest bits.
  constexpr double kShift = 12583039;
  x = merged(Op::Min, merged(Op::Max, multiply(x, number(scale)), number(-127)), number(128));
  const int shifted = mad(x, number(1), number(kShift));
  const int fraction = add(x, mad(shifted, number(-1), number(kShift)));
  const int power = exp2_ == Exp2::Cubic
                        ? polynomial(fraction, {0.0550089031, 0.242210968, 0.693282933, 1})
                        : polynomial(fraction, {0.00132647239, 0.00967151287, 0.0555073375,
                                                0.240222421, 0.693146978, 1});
  return multiply(power, issue("sfpshft", -1, shifted, 23));
}

int LaneGraph::log2(int x) {
  const int mantissa = issue("sfpsetexp", x, -1, 127);
  const int halves =
      choose({add(mantissa, number(-std::numbers::sqrt2)), kNotNegative}, number(1), number(0));
  const int t = mad(mantissa, mad(halves, number(-0.5), number(1)), number(-1));
  const int whole = add(add(issue("sfpcast", issue("sfpexexp", x)), number(-127)), halves);
  int result = mad(polynomial(t, {-0.14973131, 0.235708859, -0.248323107, 0.286868984, -0.360263448,
                                  0.480931158, -0.721352488, 1.44269492}),
                   t, whole);
  result = choose(exponent_is(x, 255), x, result);
  result = choose({x, kNegative}, bits(kNan), result);
  return choose(exponent_is(x, 0), number(-kInfinity), result);
}

/// Formula 7.1.26 of Abramowitz and Stegun. Near zero the power's error is all of the result's.
int LaneGraph::erf(int x) {
  const int size = merged(Op::Min, issue("sfpabs", x), number(4));
  const int t = reciprocal(mad(size, number(0.3275911), number(1)));
  const int factor =
      polynomial(t, {-1.061405429, 1.453152027, -1.421413741, 0.284496736, -0.254829592, 0});
  const Exp2 usual = std::exchange(exp2_, std::max(exp2_, Exp2::Cubic));
  const int result = mad(factor, exp2(multiply(size, size), -std::numbers::log2e), number(1));
  exp2_ = usual;
  return choose({x, kNegative}, negate(result), result);
}

// A first guess from the bits is within an eighth, and each step of Newton's squares the error.

int LaneGraph::reciprocal(int x) {
  int y = issue("sfpiadd.subtract", bits(0x7ef311c7), x);
  const int minus = issue("sfpmov.negate", x);
  for (int step = 0; step < 3; ++step) y = mad(y, mad(minus, y, number(1)), y);
  y = choose(exponent_is(x, 253, kNotNegative), number(0), y);
  return choose(exponent_is(x, 0), issue("sfpsetexp", issue("sfpsetman", x), -1, 255), y);
}

int LaneGraph::rsqrt(int x) {
  int y = issue("sfpiadd.subtract", bits(0x5f3759df), issue("sfpshft", -1, x, -1));
  const int half = multiply(x, number(-0.5));
  for (int step = 0; step < 3; ++step) y = mad(y, mad(multiply(half, y), y, number(0.5)), y);
  y = choose(exponent_is(x, 255), number(0), y);
  y = choose({x, kNegative}, bits(kNan), y);
  return choose(exponent_is(x, 0), number(kInfinity), y);
}

// ---- Expressions.

LaneGraph::Test LaneGraph::compare_integers(const Expr& comparison) {
  auto [shared, varying] = difference(comparison, op_);
  int sum = -1;
  for (const auto& [atom, coefficient] : varying.terms()) {
    const bool is_column = same(atom, op_.column);
    const bool is_place = is_column || same(atom, op_.row);
    if (is_place) shared = shared + Linear::of((is_column ? column_ : row_) * kSide) * coefficient;
    const int term =
        multiply(is_place ? lane_place(is_column) : of(atom), number(real(coefficient)));
    sum = sum < 0 ? term : add(sum, term);
  }
  const Op op = comparison.op();
  shared = shared - Linear(op == Op::Lt ? 1 : 0);
  // Far from zero only its sign matters, and a processor has no float of an int64.
  constexpr int64_t kFar = 1 << 30;
  const int rest =
      uniform(comparison.arg(0).type() == kInt64 ? clamped(shared, -kFar, kFar) : shared.to_expr());
  // The part that is shared is never -0, and so neither is the sum.
  return {sum < 0 ? rest : add(sum, rest), op == Op::Eq   ? kZero
                                           : op == Op::Ne ? kNotZero
                                                          : kNotNegative};
}

/// By their bits, which also serves for infinities. Adding zero turns -0 into 0.
LaneGraph::Test LaneGraph::compare_floats(const Expr& comparison) {
  const auto side = [&](size_t arg) {
    const int held = of(comparison.arg(arg));
    return known(held) ? number(*known(held) + 0.) : mad(held, number(1), number(0));
  };
  const int a = side(0);
  const int b = side(1);
  switch (comparison.op()) {
    case Op::Lt:
      return {issue("sfpxor", b, merged(Op::Min, a, b)), kNotZero};
    case Op::Le:
      return {issue("sfpxor", a, merged(Op::Min, a, b)), kZero};
    default:
      return {issue("sfpxor", b, a), comparison.op() == Op::Eq ? kZero : kNotZero};
  }
}

LaneGraph::Test LaneGraph::test(const Expr& condition) {
  const Op op = condition.op();
  if (!is_lanewise(condition, op_)) return {of(condition)};
  if (op >= Op::Eq && op <= Op::Le)
    return condition.arg(0).type().is_index() ? compare_integers(condition)
                                              : compare_floats(condition);
  if (op == Op::Cast) return {issue("sfpabs", of(condition.arg(0)))};
  if (op != Op::Not) return {of(condition)};
  const Test opposite = test(condition.arg(0));
  return {opposite.value, static_cast<Sign>(opposite.sign ^ kNotNegative)};
}

int LaneGraph::compute(const Expr& expr) {
  if (expr.op() == Op::Constant) return number(expr->value().as_double());
  if (!is_lanewise(expr, op_)) return uniform(expr);
  const auto arg = [&](size_t index) { return of(expr.arg(index)); };
  const bool is_float = expr.type().is_float();
  switch (expr.op()) {
    case Op::Variable: {
      if (same(expr, op_.row)) return add(lane_place(false), of(row_ * kSide));
      if (same(expr, op_.column)) return add(lane_place(true), of(column_ * kSide));
      const auto feed = std::ranges::find_if(
          op_.feeds, [&](const Feed& each) { return same(each.element, expr); });
      if (feed == op_.feeds.end()) return uniform(expr);
      return input(static_cast<int>(feed - op_.feeds.begin()) * stride_ * kRows);
    }
    case Op::Cast:
      if (expr.type().is_bool()) return choose(test(expr), number(1), number(0));
      if (!Format::of(expr.type()).is_native()) break;
      return arg(0);
    case Op::Eq:
    case Op::Ne:
    case Op::Lt:
    case Op::Le:
    case Op::Not:
      return choose(test(expr), number(1), number(0));
    case Op::Select: {
      const Test condition = test(expr.arg(0));
      const int if_true = arg(1);
      return choose(condition, if_true, arg(2));
    }
    case Op::Neg:
      return is_float ? issue("sfpmov.negate", arg(0)) : negate(arg(0));
    case Op::Abs:
      return issue("sfpabs", arg(0));
    case Op::Exp:
    case Op::Exp2:
      return exp2(arg(0), expr.op() == Op::Exp ? std::numbers::log2e : 1);
    case Op::Log:
    case Op::Log2:
      return multiply(log2(arg(0)), number(expr.op() == Op::Log ? std::numbers::ln2 : 1));
    case Op::Erf:
      return erf(arg(0));
    case Op::Rsqrt:
      return rsqrt(arg(0));
    case Op::Sqrt: {
      const int x = arg(0);
      const int root = choose(exponent_is(x, 0), x, multiply(x, rsqrt(x)));
      return choose(exponent_is(x, 255), x, root);
    }
    case Op::Tanh: {
      // Near zero the power's error is all of the result's.
      const int x = arg(0);
      const Exp2 usual = std::exchange(exp2_, std::max(exp2_, Exp2::Cubic));
      const int power = exp2(x, 2 * std::numbers::log2e);
      exp2_ = usual;
      return mad(reciprocal(add(power, number(1))), number(-2), number(1));
    }
    default:
      break;
  }
  std::vector<int> args;
  for (size_t index = 0; index < expr->args.size(); ++index) args.push_back(arg(index));
  switch (expr.op()) {
    case Op::Add:
      return add(args[0], args[1]);
    case Op::Sub:
      return add(negate(args[1]), args[0]);
    case Op::Mul:
    case Op::And:
      return multiply(args[0], args[1]);
    case Op::Fma:
      return mad(args[0], args[1], args[2]);
    case Op::Div:
      if (!is_float) break;
      return multiply(args[0], known(args[1]) ? number(1. / *known(args[1])) : reciprocal(args[1]));
    case Op::Or:
    case Op::Min:
    case Op::Max:
      return merged(expr.op() == Op::Min ? Op::Min : Op::Max, args[0], args[1]);
    default:
      break;
  }
  throw NoLanes{fmt::format("{} of {}", op_name(expr.op()), expr.arg(0).type().name())};
}

int LaneGraph::of(const Expr& expr) {
  const auto found = values_.find(expr);
  return found != values_.end() ? found->second : values_[expr] = compute(expr);
}

int LaneGraph::value(const Expr& expr, Exp2 exp2) {
  exp2_ = exp2;
  return of(expr);
}

int LaneGraph::gathered(Gather gather, Op merge) {
  if (gather == Gather::Diagonal) {
    const int row = lane_place(false);
    const int apart = issue("sfpxor", row, lane_place(true));
    return choose({apart, kZero}, input(0), number(0));
  }
  int total = input(0);
  if (gather == Gather::FirstColumn) {
    const int lanes = add_node({.kind = Kind::Fixed, .number = kLaneNumbers, .per_lane = true});
    total = choose({issue("sfpand", lanes, bits(14)), kZero}, total, number(0));
    merge = Op::Add;
  } else {
    for (const int rows : {2, 16, 18}) total = merged(merge, total, input(rows));
  }
  for (int distance = 1; distance < 8; distance *= 2) {
    int turned = total;
    for (int lane = 0; lane < distance; ++lane) turned = issue("sfpshft2.rotate", turned);
    total = merged(merge, total, turned);
  }
  return total;
}

}  // namespace smalti::mesh
