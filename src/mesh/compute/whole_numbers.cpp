#include "mesh/compute/whole_numbers.h"

#include <algorithm>
#include <cmath>

#include "ir/walk.h"

namespace smalti::mesh {
namespace {

constexpr double kLargestExact = 1 << 24;

struct Range {
  double low = 0;
  double high = 0;

  double size() const { return std::max(-low, high); }
};

Range range_of(const Interval& interval) { return {real(interval.low), real(interval.high)}; }

class Proof {
 public:
  Proof(const SquareOp& op, const Analyzer& analyzer) : op_(op), analyzer_(analyzer) {}

  std::string fault;

  /// The values of an integer.
  Range check(const Expr& expr) {
    if (!is_lanewise(expr, op_) || same(expr, op_.row) || same(expr, op_.column))
      return expr.type().is_float() ? Range() : range_of(analyzer_.bounds(expr));
    if (expr.op() >= Op::Eq && expr.op() <= Op::Le && expr.arg(0).type().is_index()) {
      // However large the part that all elements share is, the sign of the sum is right.
      double size = 0;
      const Linear varying = difference(expr, op_).second;
      for (const auto& [atom, coefficient] : varying.terms())
        size += check(atom).size() * real(std::abs(coefficient));
      require(size < kLargestExact, "an integer that is compared may pass 2^24");
      return {0, 1};
    }
    std::vector<Range> args;
    for (const Expr& arg : expr->args) args.push_back(check(arg));
    if (!expr.type().is_integer()) return {0, 1};
    const Range type = range_of(Interval::of(expr.type()));
    if (expr.op() == Op::Variable)
      return {std::max(type.low, -real(kLargestInteger)),
              std::min(type.high, real(kLargestInteger))};
    const Range range = exact(expr, args);
    require(range.size() <= kLargestExact, "an integer in an element's value may pass 2^24");
    // A sum that may wrap goes through the unsigned type and back, which changes no small number.
    require((range.low >= type.low && range.high <= type.high) || wrapping_.contains(expr),
            "an integer in an element's value may wrap around");
    return range;
  }

  void note_wrapping(const Expr& value) {
    visit(value, [&](const Expr& node) {
      if (node.op() == Op::Cast && node.type().is_index() && node.arg(0).op() == Op::Cast &&
          node.arg(0).type().bits == node.type().bits)
        wrapping_.insert(node.arg(0));
    });
  }

  void require(bool holds, const char* otherwise) {
    if (!holds && fault.empty()) fault = otherwise;
  }

 private:
  Range exact(const Expr& expr, const std::vector<Range>& args) {
    const Range& a = args.front();
    const Range& b = args.back();
    switch (expr.op()) {
      case Op::Cast:
        require(!expr.arg(0).type().is_float(), "a float is converted to an integer");
        return a;
      case Op::Select:
        return {std::min(args[1].low, b.low), std::max(args[1].high, b.high)};
      case Op::Add:
        return {a.low + b.low, a.high + b.high};
      case Op::Sub:
        return {a.low - b.high, a.high - b.low};
      case Op::Mul: {
        const auto [low, high] =
            std::minmax({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
        return {low, high};
      }
      case Op::Min:
        return {std::min(a.low, b.low), std::min(a.high, b.high)};
      case Op::Max:
        return {std::max(a.low, b.low), std::max(a.high, b.high)};
      case Op::Neg:
        return {-a.high, -a.low};
      case Op::Abs:
        return {0, a.size()};
      default:
        return {};  // The vector routines refuse it.
    }
  }

  const SquareOp& op_;
  const Analyzer& analyzer_;
  ExprSet wrapping_;
};

}  // namespace

bool is_lanewise(const Expr& expr, const SquareOp& op) {
  return contains(expr, [&](const Expr& node) {
    return node.type().is_float() || same(node, op.row) || same(node, op.column) ||
           std::ranges::any_of(op.feeds,
                               [&](const Feed& feed) { return same(feed.element, node); });
  });
}

std::pair<Linear, Linear> difference(const Expr& comparison, const SquareOp& op) {
  const Linear whole = Linear::of(comparison.arg(1)) - Linear::of(comparison.arg(0));
  Linear varying;
  for (const Term& term : whole.terms()) {
    if (is_lanewise(term.atom, op)) varying = varying + Linear::term(term.atom, term.coefficient);
  }
  return {whole - varying, varying};
}

std::string inexact_integer(const SquareOp& op, Analyzer analyzer) {
  analyzer.bind_range(op.row, op.rows * kSide);
  analyzer.bind_range(op.column, op.columns * kSide);
  Proof proof(op, analyzer);
  for (const Output& output : op.outputs) {
    proof.note_wrapping(output.value);
    const Range range = proof.check(output.value);
    proof.require(!output.value.type().is_integer() || range.size() <= kLargestInteger,
                  "an integer that is stored may pass 2^23");
  }
  return proof.fault;
}

}  // namespace smalti::mesh
