// How long a call of a compute kernel keeps each of a core's three threads busy. The first unpacks
// squares, the second drives the matrix unit, and the third drives the vector unit and packs.
#pragma once

#include "arch/mesh.h"

namespace smalti::mesh {

struct CallCost {
  /// How the threads wait for each other in it.
  enum class Kind : uint8_t {
    Apart,
    Acquire,   ///< The second waits for a set of registers.
    Feed,      ///< The second waits for what the first unpacks.
    Direct,    ///< The first unpacks into the registers, while the second stands by.
    HandOver,  ///< The third waits for the second.
    Release,
    Publish,  ///< The third tells that all before is packed.
    Await,    ///< The first waits for the earliest such word.
  };

  Kind kind = Kind::Apart;
  double unpack = 0;
  double matrix = 0;
  double back = 0;
};

/// What a call's cost depends on, besides its entry.
struct CallSize {
  int64_t a_bytes = 0;  ///< Of a square.
  int64_t b_bytes = 0;
  int64_t height = 1;  ///< Of a product, in squares.
  int64_t width = 1;
  double cycles = 0;  ///< Of the product of two squares, or of a routine.
  bool adds = false;
};

CallCost cost_of(const Instruction& entry, const CallSize& size, const Machine& machine);

}  // namespace smalti::mesh
