// A lowered kernel in the form that the emulator runs: a flat list of steps, so that a warp can
// stop at any of them, over expressions whose variables and buffers are resolved to numbers.
#pragma once

#include <deque>
#include <vector>

#include "arch/machine.h"
#include "ir/function.h"

namespace smalti::emulate {

/// A tensor, tile, register array or tensor map.
struct Storage {
  Buffer buffer;
  Scope scope = Scope::Global;
  int number = 0;      ///< Its place in Program::storages.
  int64_t offset = 0;  ///< In shared memory or a thread's registers; a map's place in the Launch.
  int64_t bytes = 0;   ///< Of a tile.
  /// A tensor that the kernel writes and also accesses elsewhere, and so is checked for races.
  bool watched = false;
  bool written = false;  ///< Of a tensor, as is the next.
  bool updated = false;  ///< By atomics.
  /// Its elements are narrower than a byte, and some are stored by atomics on their own bits.
  bool shares_bytes = false;
  /// Some atomic on it is ordered or gives a result, so that threads may signal through it.
  bool carries_signals = false;
  /// Registers that a tensor's elements are loaded into before it is known that they are wanted.
  bool loads_early = false;
};

struct Node {
  Op op = Op::Constant;
  DataType type;
  bool reads_memory = false;
  int arity = 0;
  uint64_t bits = 0;  ///< A constant, or a variable's slot.
  std::array<const Node*, 3> args{};
  /// Of a Load or Address; for other nodes, a shared tile whose address they are computed from.
  const Storage* storage = nullptr;
  DataType element;  ///< Of a Load or Address.
};

/// Where a matrix instruction's register operand keeps its elements.
struct OperandPlaces {
  /// For each thread and slot, the element's place in a row-major (m, n), (m, k) or (k, n) matrix.
  std::vector<int> elements;
  int slots = 0;
};
using MatrixPlaces = std::vector<OperandPlaces>;

enum class StepKind : uint8_t {
  Statement,  ///< One that has no body.
  If,
  Else,
  EndIf,
  Enter,  ///< Starts a loop.
  Test,   ///< Starts an iteration, or leaves the loop.
  Repeat,
  /// The block has worked out its place in the program's grid. The operands are the three indices,
  /// for each block of the cluster in turn.
  Place,
};

struct Step {
  StepKind kind = StepKind::Statement;
  const Stmt* stmt = nullptr;
  /// In the order of the statement's fields; null for one that it lacks.
  std::vector<const Node*> operands;
  int variable = -1;  ///< The slot that it defines.
  int frame = 0;      ///< How deep its If or loop is nested.
  int target = 0;     ///< Where it may jump.
  int closer = 0;     ///< The step that ends the enclosing block.
  const Instruction* instruction = nullptr;
  const MatrixPlaces* places = nullptr;
};

/// Whether the step is an atomic on a tensor that is ordered or gives a result.
bool is_signal(const Step& step);

/// Refers to the function and the kernel, which must outlive it.
struct Program {
  /// Slots that are the same in every program; Function::scalars() follow.
  enum Slot : uint8_t { kThread, kBlockX, kBlockY, kBlockZ, kProcessors, kScalars };

  /// An Extern statement, or an instruction that the machine lacks, is a CompileError.
  Program(const Function& function, const Kernel& kernel, const Machine& machine);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() = default;

  const Kernel& kernel;
  std::deque<Storage> storages;
  std::deque<Node> nodes;
  std::map<const Instruction*, MatrixPlaces> matrix_places;
  std::vector<Step> steps;
  int variables = 0;
  int frames = 0;
  int temporaries = 0;         ///< Enough to evaluate the operands of any step.
  int64_t register_bytes = 0;  ///< Of a thread.
  bool has_places = false;     ///< If not, the program's grid is the hardware's.
  bool has_ordered_atomics = false;
  bool has_signals = false;  ///< Whether any of those is on a tensor.
};

}  // namespace smalti::emulate
