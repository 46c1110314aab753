// The instruction table: what each machine instruction computes, what it costs and how it is spelt.
// Instruction selection, the source printers, the emulator and the cost model all read it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/stmt.h"
#include "layout/layout.h"

namespace smalti {

/// The threads that issue a GPU entry together, and that its layouts are over. Code that arranges
/// an entry's operands uses this; anything else asks `Machine::warp_size`.
inline constexpr int kWarp = 32;
/// The columns of a sparse matrix that 16 bits of its metadata describe.
inline constexpr int64_t kMetadataColumns = 16;

/// What an entry does. Each comment lists the operands in order.
enum class Meaning : uint8_t {
  /// (d, a, b): for every point of the iteration space, d += a × b. On a GPU the threads of the
  /// operands' layouts (a warp) issue it together, and it completes at once.
  MultiplyAccumulate,
  /// (d, a, b, accumulate[, transpose_a], [transpose_b]): wgmma. Asynchronous, by a warpgroup. `b`,
  /// and `a` unless it is in registers, are matrix descriptors. The transposes are there for 16-bit
  /// types only (transpose_a only with a descriptor); 1 means that m or n is the contiguous axis.
  AsyncMultiplyAccumulate,
  /// (d, a, b), over two steps of k: d += (a₀ + b₁)(a₁ + b₀). That is the product plus a₀a₁ + b₀b₁,
  /// which depend on one operand each and must be taken off.
  PairedProduct,
  /// (d, a): for every point, d = function(a), or for a function of two, d = function(d, a).
  /// Expressions stand for these entries, so no statement issues one.
  Function,
  MatrixFence,   ///< (): orders earlier register accesses before the wgmmas that follow.
  MatrixCommit,  ///< (): closes a group of wgmmas.
  MatrixWait,    ///< (count): until at most `count` groups are pending.
  PinRegister,   ///< (register): does nothing, but the native compiler moves no access across it.

  Move,  ///< (destination, source): `bytes` bytes, aligned to that, between any two scopes.
  /// (destination, source, block): from registers to that block of the cluster.
  MoveRemote,
  ConvertPair,  ///< (destination, low, high): casts two float32 values into neighbouring registers.
  Compute,      ///< (d, a, b, c): on words. `d` gets what the entry's `formula` gives.
  VectorAdd,    ///< (destination, source): adds registers to global memory, each atomically.
  /// (registers, row): ldmatrix. Lane 8q + r gives the address of row r (16 bytes) of matrix q, and
  /// gets 32 bits of each matrix; `transposed` swaps rows and columns of 16-bit elements.
  LoadMatrix,
  StoreMatrix,  ///< (row, registers): stmatrix, the inverse.

  AsyncCopy,    ///< (destination, source, valid): cp.async of `bytes`, zero past `valid` bytes.
  AsyncCommit,  ///< (): closes a group of the thread's asynchronous copies.
  AsyncWait,    ///< (count): until at most `count` groups are pending.

  TensorLoad,           ///< (destination, map, barrier, coordinates...): TMA, innermost first.
  TensorLoadMulticast,  ///< (destination, map, barrier, blocks, coordinates...): `blocks` is a
                        ///< mask.
  TensorStore,          ///< (source, map, coordinates...)
  TensorAdd,            ///< (source, map, coordinates...): adds each element atomically.
  TensorCommit,         ///< (): closes a group of the thread's TMA stores.
  TensorWaitRead,       ///< (count): until all but `count` groups have read their sources.
  TensorWait,           ///< (count): until all but `count` groups are complete.
  Prefetch,             ///< (map or element): a hint.
  ProxyFence,           ///< (): orders the thread's shared accesses before later TMA and wgmma.

  BarrierSync,    ///< (id, threads): a named barrier.
  BarrierArrive,  ///< (id, threads): counts towards it without waiting.
  WarpSync,       ///< ()
  Elect,          ///< (chosen): by a whole warp; 1 in one lane, and 0 in the others.
  ClusterSync,    ///< (): every thread of the cluster that has not exited.

  /// (): lets the stream's next kernel start. (after): waits until its previous one has ended.
  /// `after` is any value that is not negative.
  LaunchOrder,

  MbarrierInit,          ///< (barrier, arrivals)
  MbarrierInitFence,     ///< (): makes initialised mbarriers visible to TMA and the cluster.
  MbarrierArrive,        ///< (barrier)
  MbarrierArriveRemote,  ///< (barrier, block): at the same address in that block of the cluster.
  MbarrierArriveExpect,  ///< (barrier, bytes): the phase also waits for `bytes` more from TMA.
  MbarrierExpect,        ///< (barrier, bytes): the same without arriving.
  MbarrierWait,          ///< (barrier, parity): until the current phase's parity is not `parity`.

  RegistersGrow,    ///< (count): setmaxnreg, by a whole warpgroup.
  RegistersShrink,  ///< (count)
};

/// What an Issue statement gives for an operand.
enum class OperandKind : uint8_t {
  Value,      ///< Any expression of the operand's type.
  Immediate,  ///< An expression that is constant once loops are unrolled.
  Registers,  ///< The Address of the first of `count` elements of a Local buffer.
  Shared,     ///< An Address in shared memory.
  Global,     ///< An Address in global memory, or of a tensor map.
  Memory,     ///< An Address in any scope.
};

struct Operand {
  std::string name;
  OperandKind kind = OperandKind::Value;
  /// The element type. Register operands that only move bits are uint32, over a buffer of any type.
  DataType type = kUInt32;
  int count = 1;
  bool read = true;
  bool written = false;
  /// For a compute instruction, the affine map from the iteration space to the operand's index: a
  /// row for each of the operand's axes, a column for each axis of the space.
  std::vector<Shape> map;
  /// Where a register operand's elements are.
  std::optional<Layout> layout;
  /// The operand is a uint64 Value that describes a matrix of `type` in shared memory.
  bool is_descriptor = false;
};

struct UnitUse {
  std::string unit;
  double cycles = 0;
};

struct Instruction {
  std::string name;
  Meaning meaning = Meaning::Move;
  /// A machine has the entry if it has this feature: see `Machine::has`.
  std::string feature;
  /// The extents of a compute instruction's iteration space: (m, n, k) for a matrix product.
  Shape space;
  std::vector<Operand> operands;
  int bytes = 0;             ///< What one thread moves.
  bool transposed = false;   ///< Of LoadMatrix and StoreMatrix.
  bool approximate = false;  ///< Rounds worse than a reordered sum, so it needs `fast_math`.
  /// Of a product: `a` is 2:4 sparse, and so half as long as k. A last operand has its metadata, in
  /// words of kMetadataColumns.
  bool is_sparse = false;
  std::string unit;     ///< Where it issues.
  double latency = 1;   ///< Cycles until the result can be used.
  double interval = 1;  ///< Cycles for which it occupies the unit.
  /// Source text in which `$name` stands for an operand: PTX, or else a C++ statement.
  std::string spelling;
  bool is_ptx = true;
  uint32_t (*formula)(uint32_t a, uint32_t b, uint32_t c) = nullptr;  ///< Of Compute.
  std::vector<UnitUse> other_units;                                   ///< What else it occupies.
  Op function = Op::Add;                                              ///< Of Function.
  /// Of a Function that stands for a sequence: the same in plain arithmetic.
  Expr (*expansion)(const Expr& argument) = nullptr;
};

/// Every built-in entry.
const std::vector<Handle<Instruction>>& instruction_table();
/// The entry with that name, which must exist.
const Handle<Instruction>& instruction_named(const std::string& name);

// The families that make up the table.
std::vector<Instruction> gpu_matrix_instructions();
std::vector<Instruction> gpu_memory_instructions();
std::vector<Instruction> gpu_scalar_instructions();
std::vector<Instruction> cpu_instructions();

}  // namespace smalti
