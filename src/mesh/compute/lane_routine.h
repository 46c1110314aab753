// Routines of the vector unit: its instructions, with their registers and in their order.
//
// A square in a register is 64 rows of 16 elements: four faces. A vector holds the even or the odd
// columns of four of those rows. A routine is a loop over the vectors that may differ, two in each
// trip, so that each hides the other's latency.
#pragma once

#include <memory>

#include "mesh/compute/lane_graph.h"

namespace smalti::mesh {

struct LaneInstruction {
  const Instruction* entry = nullptr;
  int d = 0;
  int a = -1;
  int b = -1;
  int c = -1;
  Expr immediate = 0;
};

struct LaneRoutine {
  std::vector<Expr> arguments;   ///< What the caller gives.
  std::vector<Expr> parameters;  ///< The bits of those, as float32.
  std::vector<LaneInstruction> preamble;
  std::vector<LaneInstruction> body;
  Expr trip = variable("trip");
  int trips = 1;
  int step = 2;  ///< The rows by which a trip advances.

  /// From the instructions' intervals, or from what their processor takes to issue them.
  double cycles() const;
};

/// What the vector unit does for each square of an operation.
struct LaneWork {
  /// Each with the register that it starts at.
  std::vector<std::pair<std::shared_ptr<const LaneRoutine>, int>> routines;
  std::vector<int> outputs;  ///< The register that each ends up in.
};

/// The registers that each square of the operation takes.
int registers_needed(const SquareOp& op);
/// Whether the vector unit can compute its values.
bool fits_registers(const SquareOp& op, bool fast_math);

/// `row` and `column` count the operation's squares, and a square's registers are `stride` apart.
/// Raises NoLanes.
LaneWork lane_work(const SquareOp& op, const Expr& row, const Expr& column, int stride,
                   LaneGraph::Exp2 exp2);

}  // namespace smalti::mesh
