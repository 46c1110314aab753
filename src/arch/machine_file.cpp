// Reads machine files. docs/carver.md lists the keys.
#include <fstream>
#include <set>
#include <sstream>
#include <utility>

#include "arch/machine_fields.h"
#include "arch/mesh.h"

namespace smalti {
namespace {

constexpr int64_t kFormat = 1;
constexpr std::array<FieldReader::Suffix, 6> kOperationRates{{{"GFLOP/s", 1e9},
                                                              {"TFLOP/s", 1e12},
                                                              {"PFLOP/s", 1e15},
                                                              {"GOP/s", 1e9},
                                                              {"TOP/s", 1e12},
                                                              {"POP/s", 1e15}}};

class Reader : FieldReader {
 public:
  using FieldReader::FieldReader;

  Machine read() const {
    const toml::table root = parse();
    const toml::node& format = field(root, "format");
    if (format.value_exact<int64_t>() != kFormat) {
      fail(format.source(), fmt::format("this version of Smalti reads format {} only", kFormat));
    }
    const std::string kind = choice(field(root, "kind"), "kind", {"gpu", "cpu", "mesh"});
    if (kind == "mesh") return read_mesh_machine(*this, root);
    Machine machine;
    const bool gpu = kind == "gpu";
    machine.kind = gpu ? MachineKind::Gpu : MachineKind::Cpu;
    Names keys{"format", "name",   "kind",  "architecture",     "features",    "cores",
               "clock",  "memory", "units", "threads_per_core", "instruction", "model"};
    if (gpu) keys.insert(keys.end(), {"shared_per_block", "warp_size", "matrix_shape", "peak"});
    allow_only(root, keys);

    machine.name = text(field(root, "name"));
    const toml::node& architecture = field(root, "architecture");
    machine.architecture =
        gpu ? text(architecture) : choice(architecture, "architecture", {"x86_64", "aarch64"});
    machine.cores = count(field(root, "cores"));
    if (const toml::node* clock = root.get("clock")) machine.hertz = quantity(*clock, kClocks);
    if (gpu || root.contains("threads_per_core")) {
      machine.threads_per_core = count(field(root, "threads_per_core"));
    }
    if (gpu) read_gpu(root, machine);
    machine.features = features(field(root, "features"), gpu);
    machine.memories = memories(table(field(root, "memory")), gpu);
    if (const toml::node* units = root.get("units")) {
      for (const auto& [name, number] : table(*units)) {
        machine.units.push_back({std::string(name.str()), count(number)});
      }
    }
    if (const toml::node* list = root.get("instruction")) read_instructions(*this, *list, machine);
    if (const toml::node* model = root.get("model")) read_constants(*this, *model, machine);
    return machine;
  }

 private:
  void read_gpu(const toml::table& root, Machine& machine) const {
    machine.shared_bytes_per_block = size(field(root, "shared_per_block"));
    if (const toml::node* warp = root.get("warp_size")) machine.warp_size = count(*warp);
    if (const toml::node* shape = root.get("matrix_shape")) {
      if (!shape->is_array() || shape->as_array()->size() != 3)
        fail(shape->source(), "expected a list of m, n and k", "Write it like [16, 16, 16].");
      for (const toml::node& side : *shape->as_array()) machine.matrix_shape.push_back(count(side));
    }
    const toml::node* peaks = root.get("peak");
    if (peaks == nullptr) return;
    allow_only(table(*peaks),
               {"vector", "float64", "float32", "float16", "bfloat16", "float8", "int8"});
    for (const auto& [name, rate] : table(*peaks))
      machine.peaks.emplace(name.str(), quantity(rate, kOperationRates));
  }

  std::vector<std::string> features(const toml::node& node, bool gpu) const {
    if (!node.is_array()) fail(node.source(), "expected a list of features");
    std::set<std::string_view> known;
    for (const GpuFeature& feature : gpu_features()) known.insert(feature.name);
    if (!gpu) {
      const std::set<std::string_view> of_gpus = std::exchange(known, {});
      for (const Handle<Instruction>& entry : instruction_table()) {
        if (!of_gpus.contains(entry->feature) && entry->feature != kTensix)
          known.insert(entry->feature);
      }
    }
    std::set<std::string> listed;
    if (!gpu) listed.insert("portable");
    for (const toml::node& feature : *node.as_array()) {
      listed.insert(choice(feature, "feature", {known.begin(), known.end()}));
    }
    return {listed.begin(), listed.end()};
  }

  std::vector<MemoryLevel> memories(const toml::table& levels, bool gpu) const {
    const Names names =
        gpu ? Names{"registers", "shared", "l2", "dram"} : Names{"l1", "l2", "l3", "dram"};
    allow_only(levels, names);
    std::vector<MemoryLevel> result;
    for (const std::string_view name : names) {
      const toml::table& fields = table(field(levels, name));
      allow_only(fields, {"size", "bandwidth", "per_core"});
      MemoryLevel level{std::string(name), size(field(fields, "size"))};
      if (const toml::node* rate = fields.get("bandwidth")) {
        level.bytes_per_second = quantity(*rate, kRates);
      }
      if (const toml::node* per_core = fields.get("per_core")) {
        if (!per_core->is_boolean()) fail(per_core->source(), "expected true or false");
        level.per_core = per_core->as_boolean()->get();
      }
      result.push_back(level);
    }
    return result;
  }
};

}  // namespace

Machine Machine::parse(std::string_view text, const std::string& path) {
  return Reader(text, path).read();
}

Machine Machine::load(const std::string& path) {
  const std::ifstream file(path);
  if (!file) throw CompileError({}, fmt::format("the machine file {} cannot be read", path));
  std::ostringstream text;
  text << file.rdbuf();
  return parse(text.str(), path);
}

}  // namespace smalti
