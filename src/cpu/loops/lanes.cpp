#include "cpu/loops/lanes.h"

#include <algorithm>
#include <array>

#include "arith/linear.h"
#include "ir/walk.h"

namespace smalti::cpu {
namespace {

/// Such an operation needs neither a mask nor a wider type, whose lanes have four bytes.
bool moves_halfword_bits(const Expr& expr) {
  constexpr std::array kMoves{Op::Variable, Op::Cast,      Op::BitAnd,
                              Op::BitOr,    Op::ShiftLeft, Op::ShiftRight};
  return expr.type().is_integer() && expr.type().bits == 16 &&
         std::ranges::find(kMoves, expr.op()) != kMoves.end();
}

/// A comparison of indices as `slope` × lane + `start` >= 0, for a slope of 1 or -1.
struct Ramp {
  int64_t slope = 0;
  Expr start;
};

std::optional<Ramp> ramp_of(const Expr& comparison, const Expr& lane, const Lanes& body) {
  const Op op = comparison.op();
  if ((op != Op::Lt && op != Op::Le) || !comparison.arg(0).type().is_index()) return std::nullopt;
  const Linear slack =
      Linear::of(comparison.arg(1)) - Linear::of(comparison.arg(0)) - Linear(op == Op::Lt ? 1 : 0);
  const int64_t slope = slack.coefficient(lane);
  const Linear at_zero = slack - Linear::term(lane, slope);
  const auto varies = [&](const Term& term) { return body.varies(term.atom); };
  if (std::abs(slope) != 1 || std::any_of(at_zero.terms().begin(), at_zero.terms().end(), varies))
    return std::nullopt;
  return Ramp{slope, at_zero.to_expr(kInt64)};
}

}  // namespace

Lanes::Lanes(Expr counter, const Block& body) : counter_(std::move(counter)) {
  visit(body, [&](const Stmt& stmt) {
    const auto* store = stmt.as<Store>();
    if (store != nullptr && store->target->buffer->scope == Scope::Local) {
      temporaries_.insert(storage_of(store->target->buffer));
    }
  });
  visit(body, [&](const Stmt& stmt) {
    if (const auto* let = stmt.as<Let>(); let != nullptr && varies(let->value))
      variables_.insert(let->variable);
    for_each_expr(stmt, [&](const Expr& expr) { survey(expr); });
  });
}

bool Lanes::varies(const Expr& expr) const {
  return contains(expr, [&](const Expr& node) {
    if (node->buffer) return temporaries_.contains(storage_of(node->buffer));
    return node.op() == Op::Variable && (node.get() == counter_.get() || variables_.contains(node));
  });
}

std::optional<int64_t> Lanes::step(const Expr& element) const {
  const Linear offset = Linear::of(element.arg(0));
  for (const Term& term : offset.terms()) {
    if (!same(term.atom, counter_) && varies(term.atom)) return std::nullopt;
  }
  return offset.coefficient(counter_);
}

Expr Lanes::leading_lanes(const Expr& choice) const {
  if (choice.op() != Op::Select || choice.arg(1).op() != Op::Load || choice.type().is_bool() ||
      choice.arg(0)->reads_memory || choice.arg(1).arg(0)->reads_memory ||
      choice.arg(2)->reads_memory || varies(choice.arg(2)) || step(choice.arg(1)) != 1) {
    return {};
  }
  return count_passing(choice.arg(0));
}

Expr Lanes::count_passing(const Expr& test) const {
  if (test.op() != Op::And) {
    const std::optional<Ramp> ramp = ramp_of(test, counter_, *this);
    return ramp && ramp->slope < 0 ? ramp->start + 1 : Expr();
  }
  for (const int side : {0, 1}) {
    if (varies(test.arg(side))) continue;
    const Expr count = count_passing(test.arg(1 - side));
    return count.defined() ? select(test.arg(side), count, 0) : count;
  }
  const Expr first = count_passing(test.arg(0));
  const Expr second = count_passing(test.arg(1));
  return first.defined() && second.defined() ? minimum(first, second) : Expr();
}

void Lanes::survey(const Expr& expr) {
  if (expr.op() != Op::Address && !varies(expr)) return;
  if (leading_lanes(expr).defined()) return survey(expr.arg(1));
  if (expr->buffer) {
    widest_ = std::max(widest_, expr->buffer->type.is_bool() ? 4 : expr->buffer->type.bytes());
    const bool is_whole = step(expr) == (temporaries_.contains(storage_of(expr->buffer)) ? 0 : 1);
    ++(is_whole ? whole_accesses_ : scattered_accesses_);
    if (!is_whole) widest_ = std::max(widest_, 4);  // For the offsets.
    return;
  }
  constexpr int kFunctionCost = 12;
  operations_ += is_float_function(expr.op()) ? kFunctionCost : 1;
  widest_ = std::max({widest_, moves_halfword_bits(expr) ? 2 : 4, expr.type().bytes()});
  if (compare_lanes(expr, counter_, 1, *this).defined()) return;
  for (const Expr& arg : expr->args) survey(arg);
}

int64_t Lanes::width(const Target& target) const { return target.vector_bytes() / widest_; }

double Lanes::cost(int64_t lanes) const {
  const double scattered = lanes == 1 ? 1 : 1.5;
  return static_cast<double>(whole_accesses_ + operations_) / static_cast<double>(lanes) +
         scattered * scattered_accesses_;
}

bool is_affine(const Expr& expr, const Expr& counter) {
  if (expr.op() == Op::Variable || !uses(expr, counter)) return true;
  const Op op = expr.op();
  if (op == Op::Mul && uses(expr.arg(0), counter) && uses(expr.arg(1), counter)) return false;
  const bool widens = op == Op::Cast && expr.arg(0).type() == kInt32 && expr.type() == kInt64;
  if (!widens && op != Op::Add && op != Op::Sub && op != Op::Mul) return false;
  return std::all_of(expr->args.begin(), expr->args.end(),
                     [&](const Expr& arg) { return is_affine(arg, counter); });
}

bool is_in_prelude(const Expr& call) {
  constexpr std::array kFunctions{Op::Exp,  Op::Exp2, Op::Expm1, Op::Log,
                                  Op::Log2, Op::Tanh, Op::Erf,   Op::Fma};
  return call.type() == kFloat32 &&
         std::find(kFunctions.begin(), kFunctions.end(), call.op()) != kFunctions.end();
}

bool needs_library(const Expr& call) {
  constexpr std::array kInstructions{Op::Sqrt,  Op::Rsqrt,     Op::Floor,    Op::Ceil,
                                     Op::Trunc, Op::RoundEven, Op::CopySign, Op::Fma};
  return is_float_function(call.op()) && !is_in_prelude(call) &&
         std::find(kInstructions.begin(), kInstructions.end(), call.op()) == kInstructions.end();
}

Expr compare_lanes(const Expr& comparison, const Expr& lane, int64_t lanes, const Lanes& body) {
  const std::optional<Ramp> ramp = ramp_of(comparison, lane, body);
  if (!ramp || comparison.arg(0).type() != kInt64) return {};
  const Expr near = cast(kInt32, maximum(minimum(ramp->start, lanes), -lanes));
  return ramp->slope < 0 ? cast(kInt32, lane) <= near : -near <= cast(kInt32, lane);
}

}  // namespace smalti::cpu
