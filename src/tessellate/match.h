// Matching: the ways in which an entry of the instruction table can compute part of a task.
//
// Both are an iteration space with an affine map to each operand. A match lays the entry's axes
// along the task's, so that each of the entry's operands meets one of the task's:
//
//   task    out[p, f] += in[p + r, c] × w[r, c, f]
//   entry   d[m, n]   += a[m, k]      × b[k, n]
//
// gives m = p and n = f, or with the factors exchanged m = f and n = p, each with k = r or k = c.
#pragma once

#include <string>
#include <vector>

#include "arch/machine.h"

namespace smalti::tessellate {

struct TaskOperand {
  DataType type;
  /// A row for each of the operand's axes, and a column for each of the task's. A constant has
  /// none.
  std::vector<Shape> map;
};

/// At every point of an iteration space, `operands[0] += operands[1] × operands[2]` if the function
/// is Fma, and otherwise `operands[0] = function(operands[1])`. A sum is a product with a constant.
struct Task {
  Op function = Op::Fma;
  std::vector<std::string> axes;
  Shape extents;
  std::vector<TaskOperand> operands;
};

inline constexpr size_t kM = 0;
inline constexpr size_t kN = 1;
inline constexpr size_t kK = 2;

Task product_task(const Shape& extents, DataType sum, DataType a, DataType b);
Task function_task(Op function, DataType type, int64_t count);

/// Whether an operand's element changes along an axis of the space.
bool moves_along(const std::vector<Shape>& map, size_t axis);

struct Match {
  Handle<Instruction> instruction;
  /// For each of the entry's axes, the task's. It is -1 where only one step of the axis is used.
  std::vector<int> axes;
  bool exchanges_factors = false;
  Shape shape;  ///< What one issue covers, along the task's axes.
};

/// An entry may be wider than the task's factors, which are then widened for it.
std::vector<Match> matches(const Task& task, const Handle<Instruction>& entry);
/// Of all the machine's entries. Those that change rounding are there only with `fast_math`.
std::vector<Match> matches(const Task& task, const Machine& machine, bool fast_math);
/// Whether each of the entry's axes and operands meets the task's at the same position.
bool is_direct(const Match& match);

}  // namespace smalti::tessellate
