// What fits on a multiprocessor. The planner asks with what it foresees, and the passes with what
// they have built.
#pragma once

#include "arch/machine.h"

namespace smalti::cost {

inline constexpr int kWarpgroup = 128;
inline constexpr int kFewestRegisters = 24;
inline constexpr int kMostRegisters = 255;
/// What a thread needs for addresses and counters, beside its fragments.
inline constexpr int kWorkingRegisters = 24;
/// The shared memory that the driver keeps for each block.
inline constexpr int kReservedSharedBytes = 1024;

/// What a block takes. Registers are those of one thread.
struct Footprint {
  int64_t shared_bytes = 0;
  int64_t fragment_registers = 0;  ///< The most that its fragments take at once.
  int64_t largest_fragment = 0;
  int64_t product_registers = 0;  ///< The most that one wgmma's operands take; 0 without any.
};

/// A multiprocessor's 32-bit registers.
int register_file(const Machine& machine);
/// How many blocks a multiprocessor has the shared memory for, and the threads.
int64_t blocks_by_memory(const Machine& machine, int64_t shared_bytes);
int64_t blocks_by_threads(const Machine& machine, int threads);
/// The registers that each consumer thread can have, beside a producer that keeps `kept`. Without
/// setmaxnreg, the producer keeps all that it is launched with.
int consumer_registers(const Machine& machine, int consumers, int resident_blocks,
                       int kept = kFewestRegisters);
/// Whether a block has room for one more warpgroup, and its fragments for the registers left.
bool has_room_for_producer(const Machine& machine, int threads, const Footprint& footprint);
/// How many blocks a multiprocessor holds. `threads` leaves out a producer's.
int resident_blocks(const Machine& machine, int threads, bool has_producer,
                    const Footprint& footprint);

/// A cluster lies within one group of some 16 multiprocessors, and groups differ in size. So only
/// pairs can use them all: of 132, larger clusters get 120.
template <typename Count>
constexpr Count cores_for_clusters(const Count& cores, int blocks) {
  return blocks > 2 ? cores * 10 / 11 : cores;
}

}  // namespace smalti::cost
