// The calls of a compute kernel. The emitter prints them, and the simulator times them.
//
// An operation runs in rounds. Each fills one set of registers, and hands it over to the thread of
// the vector unit and the packer:
//
//   acquire; copy, add, product...; hand_over; run a routine...; pack...; release
#pragma once

#include "mesh/compute/call_cost.h"
#include "mesh/compute/lane_routine.h"
#include "mesh/compute/lowering.h"

namespace smalti::mesh {

/// With no entry, a loop that counts `variable` up to `value`; or with no variable either, a body
/// that runs if `value` holds.
struct UnitCall {
  const Instruction* entry = nullptr;
  Buffer a;  ///< The operand i is a square of this tile.
  Buffer b;  ///< And j of this one.
  std::map<std::string, Expr> operands;
  std::shared_ptr<const LaneRoutine> routine;
  CallCost cost;

  Expr variable;
  Expr value;
  std::vector<UnitCall> body;
};

using UnitCalls = std::vector<UnitCall>;

void extend(UnitCalls& calls, UnitCalls more);
/// A call with no operands.
UnitCall plain_call(const std::string& name, const Machine& machine);
/// `body` for each value of `counter` below `count`.
UnitCalls repeated(const Expr& counter, int64_t count, UnitCalls body);

/// The cycles of each thread, summed.
struct Effort {
  double unpack = 0;
  double matrix = 0;
  double back = 0;

  static Effort of(const UnitCalls& calls);
  double front() const { return std::max(unpack, matrix); }
  double longest() const { return std::max(front(), back); }
};

/// An operation on the units that a cover chose for it.
struct Covered {
  SquareOp op;
  LaneGraph::Exp2 exp2 = LaneGraph::Exp2::Quintic;
};

struct Rounds {
  int64_t height = 1;  ///< The squares of a round.
  int64_t width = 1;
  Expr row;  ///< Count the rounds, or are 0 where there is only one.
  Expr column;
  UnitCalls setup;  ///< Serves all the rounds.
  UnitCalls round;
  Effort effort;  ///< Of one.
  int64_t count = 1;

  /// Once the two sets of registers are both in use.
  double steady_cycles() const { return real(count) * effort.longest(); }
  /// What the first round, or the last, does alone.
  double lone_cycles() const { return std::min(effort.front(), effort.back); }
};

/// In the fastest shape. Raises NoLanes.
Rounds rounds_of(const Covered& covered, const SquareLowering& kernel);
/// The rounds of one row of squares, from number `first` on.
Rounds rounds_of_row(const Covered& covered, const SquareLowering& kernel, const Expr& row,
                     int64_t first = 0);

}  // namespace smalti::mesh
