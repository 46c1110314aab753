// Reads the machine file of a mesh.
#include <numeric>

#include "arch/machine_fields.h"
#include "arch/mesh.h"

namespace smalti {
namespace {

constexpr int kLongestSide = 1024;
constexpr std::array<FieldReader::Suffix, 3> kFlops{
    {{"MFLOP/s", 1e6}, {"GFLOP/s", 1e9}, {"TFLOP/s", 1e12}}};
constexpr std::array<FieldReader::Suffix, 2> kDelays{{{"cycle", 1}, {"cycles", 1}}};

class MeshReader : FieldReader {
 public:
  explicit MeshReader(const FieldReader& reader) : FieldReader(reader) {}

  Machine read(const toml::table& root) {
    allow_only(root,
               {"format", "name", "kind", "architecture", "clock", "grid", "core", "link", "dram"});
    Machine machine{.name = text(field(root, "name")), .kind = MachineKind::Mesh};
    if (const toml::node* architecture = root.get("architecture")) {
      machine.architecture = choice(*architecture, "architecture", {"wormhole_b0", "blackhole"});
    }
    machine.hertz = hertz_ = quantity(field(root, "clock"), kClocks);
    read_grid(table(field(root, "grid")));
    read_core(table(field(root, "core")));
    read_link(table(field(root, "link")));
    const toml::table& dram = table(field(root, "dram"));
    read_dram(dram);
    machine.cores = mesh_.column_count() * mesh_.row_count();
    machine.memories = {
        {"scratchpad", mesh_.core.scratchpad_bytes, mesh_.core.unpack_bytes * hertz_, true},
        {"dram", size(field(dram, "size")), mesh_.channel_bytes * mesh_.channel_count() * hertz_}};
    machine.mesh = std::make_shared<const Mesh>(mesh_);
    return machine;
  }

 private:
  double rate(const toml::table& fields, std::string_view key) const {
    return quantity(field(fields, key), kRates) / hertz_;
  }

  const toml::array& list(const toml::node& node) const {
    if (!node.is_array() || node.as_array()->empty()) {
      fail(node.source(), "expected a list that is not empty");
    }
    return *node.as_array();
  }

  int number(const toml::node& node, int least, int greatest) const {
    const int64_t value = node.value_exact<int64_t>().value_or(-1);
    if (value < least || value > greatest) {
      fail(node.source(), fmt::format("expected a whole number from {} to {}", least, greatest));
    }
    return static_cast<int>(value);
  }

  /// Every router of a side, unless the file lists some.
  std::vector<int> coordinates(const toml::node* node, int side) const {
    std::vector<int> found;
    if (node == nullptr) {
      found.resize(side);
      std::iota(found.begin(), found.end(), 0);
      return found;
    }
    for (const toml::node& each : list(*node)) {
      const int coordinate = number(each, 0, side - 1);
      if (!found.empty() && coordinate <= found.back()) {
        fail(each.source(), "expected the coordinates in increasing order");
      }
      found.push_back(coordinate);
    }
    return found;
  }

  void read_grid(const toml::table& grid) {
    allow_only(grid, {"width", "height", "topology", "networks", "core_columns", "core_rows"});
    mesh_.width = number(field(grid, "width"), 1, kLongestSide);
    mesh_.height = number(field(grid, "height"), 1, kLongestSide);
    mesh_.torus = choice(field(grid, "topology"), "topology", {"mesh", "torus"}) == "torus";
    mesh_.columns = coordinates(grid.get("core_columns"), mesh_.width);
    mesh_.rows = coordinates(grid.get("core_rows"), mesh_.height);
    const toml::node& networks = field(grid, "networks");
    if (list(networks).size() > 2) fail(networks.source(), "expected one network or two");
    for (const toml::node& network : list(networks)) {
      const std::string name = choice(network, "network", {"shortest", "east-south", "north-west"});
      if (name != "shortest" && !mesh_.torus) {
        fail(network.source(), "a network that runs one way reaches every core only on a torus",
             "Write \"shortest\", or topology = \"torus\".");
      }
      mesh_.networks.push_back(name == "shortest"     ? Routing::Shortest
                               : name == "east-south" ? Routing::EastSouth
                                                      : Routing::NorthWest);
    }
  }

  void read_core(const toml::table& fields) {
    allow_only(fields, {"scratchpad", "matrix", "fast_matrix", "vector_lanes", "unpack", "pack",
                        "accumulate", "issue"});
    Mesh::Core& core = mesh_.core;
    core.scratchpad_bytes = size(field(fields, "scratchpad"));
    core.matrix_flops = quantity(field(fields, "matrix"), kFlops) / hertz_;
    const toml::node* fast = fields.get("fast_matrix");
    core.fast_matrix_flops = fast != nullptr ? quantity(*fast, kFlops) / hertz_ : core.matrix_flops;
    core.vector_lanes = count(field(fields, "vector_lanes"));
    core.unpack_bytes = rate(fields, "unpack");
    core.pack_bytes = rate(fields, "pack");
    core.accumulate_bytes = rate(fields, fields.contains("accumulate") ? "accumulate" : "pack");
    core.issue_cycles = quantity(field(fields, "issue"), kDelays);
  }

  void read_link(const toml::table& link) {
    allow_only(link, {"bandwidth", "latency", "packet", "buffer"});
    if (const toml::node* buffer = link.get("buffer")) mesh_.buffer_bytes = size(*buffer);
    mesh_.link_bytes = rate(link, "bandwidth");
    mesh_.hop_cycles = quantity(field(link, "latency"), kDelays);
    mesh_.packet_bytes = size(field(link, "packet"));
    if (mesh_.packet_bytes < 16 || mesh_.packet_bytes > 1 << 20) {
      fail(field(link, "packet").source(), "a packet holds at least 16 B, and at most 1 MiB");
    }
  }

  void read_dram(const toml::table& dram) {
    allow_only(dram, {"size", "channel_bandwidth", "latency", "channels"});
    mesh_.channel_bytes = rate(dram, "channel_bandwidth");
    mesh_.channel_cycles = quantity(field(dram, "latency"), kDelays);
    for (const toml::node& channel : list(field(dram, "channels"))) {
      if (!channel.is_array() || channel.as_array()->size() != 2) {
        fail(channel.source(), "expected the router of a channel, as [x, y]");
      }
      const toml::array& place = *channel.as_array();
      mesh_.channels.push_back(
          {number(place[0], 0, mesh_.width - 1), number(place[1], 0, mesh_.height - 1)});
    }
  }

  Mesh mesh_;
  double hertz_ = 1;
};

}  // namespace

Machine read_mesh_machine(const FieldReader& reader, const toml::table& root) {
  return MeshReader(reader).read(root);
}

}  // namespace smalti
