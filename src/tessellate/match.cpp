#include "tessellate/match.h"

#include <algorithm>

namespace smalti::tessellate {
namespace {

Op function_of(const Instruction& entry) {
  return entry.meaning == Meaning::Function ? entry.function : Op::Fma;
}

/// Whether `wide` can stand for `type` in a product that is summed in `sum`.
bool can_hold(DataType wide, DataType type, DataType sum) {
  return wide == type || wide == sum ||
         (wide.is_signed() && !type.is_float() && type.bits < wide.bits);
}

class Matcher {
 public:
  Matcher(const Task& task, const Handle<Instruction>& entry, bool exchanged)
      : task_(task), match_{entry, {}, exchanged, Shape(task.extents.size(), 1)} {}

  void add_to(std::vector<Match>& found) {
    const std::vector<Operand>& operands = match_.instruction->operands;
    if (operands[0].type != task_.operands[0].type) return;
    for (size_t i = 1; i < task_.operands.size(); ++i) {
      if (!can_hold(operands[i].type, partner(i).type, operands[0].type)) return;
    }
    extend(found);
  }

 private:
  const TaskOperand& partner(size_t operand) const {
    return task_.operands[match_.exchanges_factors && operand > 0 ? 3 - operand : operand];
  }

  /// A constant may be repeated along the entry's axis. Every other operand must move in both or in
  /// neither.
  bool agree(size_t own, size_t axis) const {
    for (size_t i = 0; i < task_.operands.size(); ++i) {
      const std::vector<Shape>& map = partner(i).map;
      if (i > 0 && map.empty()) continue;
      if (moves_along(match_.instruction->operands[i].map, own) != moves_along(map, axis))
        return false;
    }
    return true;
  }

  void extend(std::vector<Match>& found) {
    const Shape& space = match_.instruction->space;
    const size_t own = match_.axes.size();
    if (own == space.size()) return found.push_back(match_);
    bool is_laid = false;
    for (size_t axis = 0; space[own] > 1 && axis < task_.extents.size(); ++axis) {
      if (match_.shape[axis] > 1 || !agree(own, axis)) continue;
      is_laid = true;
      match_.axes.push_back(static_cast<int>(axis));
      match_.shape[axis] = space[own];
      extend(found);
      match_.shape[axis] = 1;
      match_.axes.pop_back();
    }
    if (is_laid) return;
    match_.axes.push_back(-1);
    extend(found);
    match_.axes.pop_back();
  }

  const Task& task_;
  Match match_;
};

}  // namespace

Task product_task(const Shape& extents, DataType sum, DataType a, DataType b) {
  const Shape m{1, 0, 0};
  const Shape n{0, 1, 0};
  const Shape k{0, 0, 1};
  return {Op::Fma, {"m", "n", "k"}, extents, {{sum, {m, n}}, {a, {m, k}}, {b, {k, n}}}};
}

Task function_task(Op function, DataType type, int64_t count) {
  const TaskOperand values{type, {Shape{1}}};
  return {function, {"element"}, {count}, {values, values}};
}

bool moves_along(const std::vector<Shape>& map, size_t axis) {
  return std::ranges::any_of(map, [&](const Shape& row) { return row[axis] != 0; });
}

std::vector<Match> matches(const Task& task, const Handle<Instruction>& entry) {
  std::vector<Match> found;
  if (entry->space.empty() || function_of(*entry) != task.function) return found;
  Matcher(task, entry, false).add_to(found);
  if (task.function == Op::Fma) Matcher(task, entry, true).add_to(found);
  return found;
}

std::vector<Match> matches(const Task& task, const Machine& machine, bool fast_math) {
  std::vector<Match> found;
  for (const Meaning meaning : {Meaning::AsyncMultiplyAccumulate, Meaning::MultiplyAccumulate,
                                Meaning::PairedProduct, Meaning::Function}) {
    for (const Handle<Instruction>& entry : machine.instructions(meaning)) {
      if (entry->approximate && !fast_math) continue;
      for (Match& match : matches(task, entry)) found.push_back(std::move(match));
    }
  }
  return found;
}

bool is_direct(const Match& match) {
  for (size_t own = 0; own < match.axes.size(); ++own) {
    if (match.instruction->space[own] > 1 && match.axes[own] != static_cast<int>(own)) return false;
  }
  return !match.exchanges_factors;
}

}  // namespace smalti::tessellate
