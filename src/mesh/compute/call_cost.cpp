#include "mesh/compute/call_cost.h"

#include <algorithm>

#include "mesh/compute/lane_graph.h"

namespace smalti::mesh {
namespace {

using Kind = CallCost::Kind;

double use_of(const Instruction& entry, std::string_view unit, double otherwise = 0) {
  const auto found = std::ranges::find(entry.other_units, unit, &UnitUse::unit);
  return found == entry.other_units.end() ? otherwise : found->cycles;
}

/// One factor's square stays in the unit while the other's pass. Wormhole lets two stay at once.
int64_t product_bytes(const CallSize& size, const Machine& machine) {
  const auto [staying, passing] = std::minmax(size.height, size.width);
  const int64_t passes = machine.architecture == "blackhole" ? staying : ceil_div(staying, 2);
  const bool a_stays = size.width >= size.height;
  return staying * (a_stays ? size.a_bytes : size.b_bytes) +
         passes * passing * (a_stays ? size.b_bytes : size.a_bytes);
}

}  // namespace

CallCost cost_of(const Instruction& entry, const CallSize& size, const Machine& machine) {
  static const std::map<const Instruction*, Kind> kWaits{{&tensix("acquire"), Kind::Acquire},
                                                         {&tensix("hand_over"), Kind::HandOver},
                                                         {&tensix("release"), Kind::Release},
                                                         {&tensix("publish"), Kind::Publish},
                                                         {&tensix("await"), Kind::Await}};
  const Mesh::Core& core = machine.mesh->core;
  CallCost cost{Kind::Apart, use_of(entry, "unpack"), entry.interval, use_of(entry, "pack")};
  if (kWaits.contains(&entry)) {
    cost.kind = kWaits.at(&entry);
  } else if (&entry == &tensix("pack")) {
    const double moving =
        real(size.a_bytes) / (size.adds ? core.accumulate_bytes : core.pack_bytes);
    cost = {Kind::Apart, 0, 0, std::max(entry.interval + moving, use_of(entry, "issue"))};
  } else if (&entry == &tensix("run")) {
    cost.back += size.cycles * 32 / core.vector_lanes;
  } else if (&entry == &tensix("product")) {
    cost = {Kind::Feed,
            std::max(cost.unpack, real(product_bytes(size, machine)) / core.unpack_bytes),
            real(size.height * size.width) * (size.cycles + entry.interval)};
  } else if (entry.latency > 1) {
    cost.kind = Kind::Feed;
    const double bytes =
        real(size.a_bytes) + real(size.b_bytes) * use_of(entry, "second_faces", 4) / 4;
    cost.unpack = std::max(cost.unpack, bytes / core.unpack_bytes);
    const bool moves = &entry == &tensix("copy") || &entry == &tensix("transpose");
    if (moves && size.a_bytes == Format().square_bytes()) {
      // The two processors hand a register to and fro, so neither's time hides the other's.
      cost.kind = Kind::Direct;
      cost.unpack += entry.interval;
      cost.matrix = cost.unpack + use_of(entry, "in_registers");
    }
  }
  return cost;
}

}  // namespace smalti::mesh
