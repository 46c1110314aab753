// One trip of the loop along k that computes a block of a product in a CPU's registers.
#pragma once

#include "tessellate/cover.h"

namespace smalti::tessellate {

/// How many neighbours along k lie together in b, and in a lane of a vector.
int64_t k_group(const Instruction& instruction);
/// Whether the operands are in tile registers, whose shapes are configured and so can be shortened.
bool uses_tile_registers(const Instruction& instruction);
/// Whether the instruction takes bytes of the other signedness than a `b` of that type has. Those
/// are then stored with their top bit flipped, which offsets them by 128, and each sum starts
/// without its row's product with that offset.
bool flips_b(const Instruction& instruction, DataType b);
int vector_registers(const Machine& machine);

/// A box of an operand that one register holds.
struct Value {
  int operand = 0;  ///< 0 for a sum, 1 for a and 2 for b.
  Shape origin;     ///< Along m, n and k of the block; 0 on the axis that the operand lacks.
  Shape extents;
  const Instruction* user = nullptr;  ///< The first.
};

struct Trip {
  int64_t depth = 1;  ///< Along k.
  /// A long chain of additions is split between two sums of the same box.
  std::vector<Value> sums;
  std::vector<Value> factors;
  /// Each reads its values of a, then those of b. They are in an order that needs few registers.
  std::vector<Operation> body;
  std::vector<Handle<Instruction>> instructions;  ///< Of each operation.
  std::vector<int> free_registers;  ///< Beside the sums, in the vector and the tile file.

  Trip(const Patch& patch, const Machine& machine);

  bool fits_registers() const;
  Loads loads() const;
  double cycles() const;
};

}  // namespace smalti::tessellate
