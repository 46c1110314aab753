#include "mesh/compute/wrapped_sums.h"

#include "arith/wrapping.h"
#include "ir/walk.h"

namespace smalti::mesh {
namespace {

/// Adds `factor` times an int32 to the parts. Inner sums that wrap have the same low bits.
void add_low_bits(const Expr& expr, int64_t factor, const Varies& varies, WrappedSum& parts) {
  const Linear sum = Linear::of(expr) * factor;
  parts.start = parts.start + Linear(sum.constant());
  for (const auto& [atom, coefficient] : sum.terms()) {
    if (const Expr inner = unwrapped(atom); inner.defined() && is_ring_operation(inner)) {
      add_low_bits(inner, coefficient, varies, parts);
    } else {
      Linear& part = varies(atom) ? parts.step : parts.start;
      part = part + Linear::term(atom, coefficient);
    }
  }
}

/// Compares zero with `difference`.
Expr compare_with_zero(Op op, const Linear& difference, const Varies& varies,
                       const Setting& setting) {
  for (const auto& [atom, coefficient] : difference.terms()) {
    const std::optional<WrappedSum> parts = split_wrapped(atom, varies, setting);
    if (!parts) continue;
    const Linear sum = parts->start + parts->step;
    const Linear before = difference + (sum - Linear::term(atom)) * coefficient;
    return select(sum.to_expr(kInt64) < int_constant(kInt64, kHalfPeriod),
                  compare_with_zero(op, before, varies, setting),
                  compare_with_zero(op, before - Linear(kPeriod) * coefficient, varies, setting));
  }
  return apply(op, {int_constant(kInt64, 0), difference.to_expr(kInt64)});
}

}  // namespace

bool follows_data(const Expr& expr, const Setting& setting) {
  const std::vector<Expr> scalars = setting.function.scalars();
  return setting.tables.used_by(expr) || uses_any(expr, {scalars.begin(), scalars.end()});
}

std::optional<WrappedSum> split_wrapped(const Expr& atom, const Varies& varies,
                                        const Setting& setting) {
  if (atom.type() != kInt32 || !unwrapped(atom).defined()) return std::nullopt;
  if (!is_ring_operation(unwrapped(atom)) || !varies(atom)) return std::nullopt;
  WrappedSum parts;
  add_low_bits(atom, 1, varies, parts);
  const Expr start = parts.start.to_expr(kInt64);
  if (!follows_data(start, setting)) return std::nullopt;
  parts.start = Linear::of(start % int_constant(kInt64, kPeriod));
  return parts;
}

Expr compare_exactly(const Expr& value, const Varies& varies, const Setting& setting) {
  return rewrite(value, [&](const Expr& node) {
    const bool compares =
        node.op() >= Op::Eq && node.op() <= Op::Le && node.arg(0).type().is_index();
    if (!compares || !varies(node) || !follows_data(node, setting)) return node;
    return compare_with_zero(node.op(), Linear::of(node.arg(1)) - Linear::of(node.arg(0)), varies,
                             setting);
  });
}

Expr clamped(const Linear& sum, int64_t low, int64_t high) {
  return cast(kInt32, minimum(maximum(sum.to_expr(kInt64), int_constant(kInt64, low)),
                              int_constant(kInt64, high)));
}

}  // namespace smalti::mesh
