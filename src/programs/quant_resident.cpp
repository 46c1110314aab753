#include "programs/quant_resident.h"

namespace smalti::programs {

ResidentProduct::ResidentProduct(const QuantKind& kind, const QuantTiles& tiles, int64_t units,
                                 int64_t columns)
    : kind_(kind),
      t_(tiles),
      columns_(columns),
      steps_(ceil_div(columns, tiles.step_columns())),
      weight_(kind, units, ceil_div(columns, kGpuUnitColumns), ceil_div(columns, kind.group)) {}

void ResidentProduct::hold(const Buffer& x) {
  T::annotate_plan({.cluster = {{1, 1}}, .split = 1});
  for (const Buffer& tensor : weight_.all()) T::annotate_constant(tensor);
  const int64_t step = t_.step_columns();
  const int64_t length = step / t_.slices;
  x_ = T::alloc_shared("x", {steps_ * kResidentRows, length}, kind_.operand);
  const auto place = [&](const Value& token, const Value& j) {
    return x_(j / step * kResidentRows + j % step / length * t_.tokens + token, j % length);
  };
  if (const int64_t rest = steps_ * step - columns_; rest > 0) {
    for (auto [i, j] : T::Parallel(t_.tokens, rest)) place(i, columns_ + j) = 0;
  }
  if (const int64_t used = t_.slices * t_.tokens; used < kResidentRows) {
    for (auto [turn, i, j] : T::Parallel(steps_, kResidentRows - used, length))
      x_(turn * kResidentRows + used + i, j) = 0;
  }
  for (auto [i, j] : T::Parallel(t_.tokens, columns_)) place(i, j) = x(i, j);
}

Buffer ResidentProduct::multiply(const std::vector<Value>& units) const {
  std::vector<Value> runs;
  runs.reserve(units.size());
  for (const Value& unit : units) runs.push_back(T::let("unit", unit));
  const QuantBlock block(kind_, t_, weight_, t_.units);
  block.multiply(
      {.runs = runs,
       .steps = steps_,
       .x = [&](const Value& step, int64_t column) { return x_(step * kResidentRows, column); },
       .is_sole_reader = true,
       .streams_factors = true});
  return block.staged(T::float32, [](const Value& sum, const Value&) { return sum; });
}

}  // namespace smalti::programs
