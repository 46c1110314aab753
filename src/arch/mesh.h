// A mesh accelerator: a grid of routers, some of which have a core or a DRAM channel. Rates are in
// bytes or operations a cycle, and delays in cycles. machines/wormhole.toml shows every key.
#pragma once

#include <array>
#include <vector>

#include "arch/machine.h"

namespace smalti {

/// A router. x grows to the east and y to the south.
struct Place {
  int x = 0;
  int y = 0;

  friend auto operator<=>(const Place&, const Place&) = default;
};

/// The links that leave a router in one network, and those from and to what is attached to it.
enum class Port : uint8_t { East, West, South, North, Inject, Eject };
inline constexpr int kPorts = 6;

/// How a network takes a packet to its place. It turns at most once.
enum class Routing : uint8_t {
  Shortest,   ///< Along x and then y, each the shorter way.
  EastSouth,  ///< Only east and then only south, around a torus.
  NorthWest,  ///< Only north and then only west.
};

/// A straight part of a route.
struct Leg {
  Place from;
  Port direction = Port::East;
  int hops = 0;
};

struct Mesh {
  struct Core {
    int64_t scratchpad_bytes = 0;
    double matrix_flops = 0;
    double fast_matrix_flops = 0;  ///< With fast_math.
    int vector_lanes = 1;
    double unpack_bytes = 0;      ///< From the scratchpad to the units.
    double pack_bytes = 0;        ///< And back.
    double accumulate_bytes = 0;  ///< Back, adding to what is there.
    double issue_cycles = 0;      ///< To start one message.
  };

  int width = 1;
  int height = 1;
  bool torus = false;
  std::vector<int> columns;  ///< The x of each column of cores, in increasing order.
  std::vector<int> rows;
  Core core;
  /// Each has links of its own. Loads and multicasts use the first, and stores the last.
  std::vector<Routing> networks;
  double link_bytes = 0;
  double hop_cycles = 0;
  int64_t packet_bytes = 0;  ///< The most data in a packet. Its header takes a cycle more.
  /// What a router holds of the writes that come over one link; 0 for no limit.
  int64_t buffer_bytes = 0;
  std::vector<Place> channels;
  double channel_bytes = 0;
  double channel_cycles = 0;

  int column_count() const { return static_cast<int>(columns.size()); }
  int row_count() const { return static_cast<int>(rows.size()); }
  int channel_count() const { return static_cast<int>(channels.size()); }
  int store_network() const { return static_cast<int>(networks.size()) - 1; }
  Place place_of_core(int column, int row) const { return {columns[column], rows[row]}; }

  /// Links are numbered from 0 to `link_count()` - 1.
  int link(int network, Place place, Port port) const {
    return ((network * height + place.y) * width + place.x) * kPorts + static_cast<int>(port);
  }
  int link_count() const { return static_cast<int>(networks.size()) * height * width * kPorts; }
  Place neighbour(Place place, Port direction) const;
  std::array<Leg, 2> route(int network, Place from, Place to) const;
};

/// The feature of the instruction table's entries for a mesh's cores, and their family.
inline constexpr const char* kTensix = "tensix";
std::vector<Instruction> mesh_instructions();

/// "wormhole", "blackhole", "ring" or "wafer". Another name is a CompileError.
Machine mesh_machine(std::string_view name);

}  // namespace smalti
