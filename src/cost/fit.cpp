#include "cost/fit.h"

#include <algorithm>

namespace smalti::cost {
namespace {

int registers_at_launch(const Machine& machine, int consumers, int resident_blocks) {
  return register_file(machine) / resident_blocks / (consumers + kWarpgroup) / 8 * 8;
}

/// ptxas demands that each wgmma fits the registers that a thread is launched with, even those of a
/// consumer, which gets more afterwards.
bool products_fit_at_launch(const Machine& machine, int consumers, int resident_blocks,
                            const Footprint& footprint) {
  constexpr int kBesideOperands = 26;
  return footprint.product_registers == 0 ||
         footprint.product_registers + kBesideOperands <=
             registers_at_launch(machine, consumers, resident_blocks);
}

}  // namespace

int register_file(const Machine& machine) {
  return static_cast<int>(machine.memory("registers").bytes / 4);
}

int64_t blocks_by_memory(const Machine& machine, int64_t shared_bytes) {
  return machine.memory("shared").bytes / (shared_bytes + kReservedSharedBytes);
}

int64_t blocks_by_threads(const Machine& machine, int threads) {
  return machine.threads_per_core / round_up(threads, machine.warp_size);
}

int consumer_registers(const Machine& machine, int consumers, int resident_blocks, int kept) {
  constexpr int kMost = kMostRegisters / 8 * 8;
  const int groups = consumers / kWarpgroup;
  const int at_launch = std::min(kMost, registers_at_launch(machine, consumers, resident_blocks));
  if (!machine.offers(Meaning::RegistersGrow)) return at_launch;
  return std::min(kMost, (at_launch * (groups + 1) - kept) / groups / 8 * 8);
}

bool has_room_for_producer(const Machine& machine, int threads, const Footprint& footprint) {
  if (threads % kWarpgroup != 0 || threads > 4 * kWarpgroup) return false;
  const bool loses_few = threads <= 2 * kWarpgroup && machine.offers(Meaning::RegistersGrow);
  return products_fit_at_launch(machine, threads, 1, footprint) &&
         (loses_few || footprint.largest_fragment + kWorkingRegisters <=
                           consumer_registers(machine, threads, 1));
}

int resident_blocks(const Machine& machine, int threads, bool has_producer,
                    const Footprint& footprint) {
  const int64_t by_memory = blocks_by_memory(machine, footprint.shared_bytes);
  const int64_t registers = footprint.fragment_registers + kWorkingRegisters;
  if (has_producer) {
    const bool two_fit = by_memory >= 2 && threads <= 2 * kWarpgroup &&
                         registers + 16 <= consumer_registers(machine, threads, 2) &&
                         products_fit_at_launch(machine, threads, 2, footprint);
    return two_fit ? 2 : 1;
  }
  const int64_t whole = round_up(threads, machine.warp_size);
  return static_cast<int>(
      std::max<int64_t>(1, std::min({by_memory, blocks_by_threads(machine, threads),
                                     register_file(machine) / (registers * whole)})));
}

}  // namespace smalti::cost
