// Reads machine files. machines/h100.toml shows every key.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <toml++/toml.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <locale>
#include <set>
#include <span>
#include <sstream>

#include "arch/machine.h"

namespace smalti {
namespace {

constexpr int64_t kFormat = 1;

using Names = std::vector<std::string_view>;
using Suffix = std::pair<std::string_view, double>;

constexpr std::array<Suffix, 5> kSizes{
    {{"B", 1}, {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40}}};
constexpr std::array<Suffix, 3> kRates{{{"MB/s", 1e6}, {"GB/s", 1e9}, {"TB/s", 1e12}}};
constexpr std::array<Suffix, 2> kClocks{{{"MHz", 1e6}, {"GHz", 1e9}}};

class Reader {
 public:
  Reader(std::string_view text, std::string path) : text_(text), path_(std::move(path)) {}

  Machine read() const {
    const toml::table root = parse();
    const toml::node& format = field(root, "format");
    if (format.value_exact<int64_t>() != kFormat) {
      fail(format.source(), fmt::format("this version of Smalti reads format {} only", kFormat));
    }
    Machine machine;
    const bool gpu = choice(field(root, "kind"), "kind", {"gpu", "cpu"}) == "gpu";
    machine.kind = gpu ? MachineKind::Gpu : MachineKind::Cpu;
    Names keys{"format", "name",  "kind",   "architecture", "features",
               "cores",  "clock", "memory", "units",        "threads_per_core"};
    if (gpu) keys.emplace_back("shared_per_block");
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
    if (gpu) machine.shared_bytes_per_block = size(field(root, "shared_per_block"));
    machine.features = features(field(root, "features"), gpu);
    machine.memories = memories(table(field(root, "memory")), gpu);
    if (const toml::node* units = root.get("units")) {
      for (const auto& [name, number] : table(*units)) {
        machine.units.push_back({std::string(name.str()), count(number)});
      }
    }
    return machine;
  }

 private:
  [[noreturn]] void fail(const toml::source_region& where, const std::string& cause,
                         const std::string& way_out = "") const {
    SourceLine line{path_, std::max(1, static_cast<int>(where.begin.line)),
                    std::max(0, static_cast<int>(where.begin.column) - 1)};
    std::istringstream lines{std::string(text_)};
    for (int number = 0; number < line.line; ++number) std::getline(lines, line.text);
    throw CompileError(std::make_shared<const SourceLine>(std::move(line)), cause, way_out);
  }

  toml::table parse() const {
    try {
      return toml::parse(text_);
    } catch (const toml::parse_error& error) {
      fail(error.source(), std::string(error.description()), "A machine file is TOML.");
    }
  }

  void allow_only(const toml::table& fields, const Names& keys) const {
    for (const auto& [key, value] : fields) {
      if (std::find(keys.begin(), keys.end(), key.str()) != keys.end()) continue;
      fail(key.source(), fmt::format("unknown key '{}'", key.str()),
           fmt::format("The keys here are: {}.", fmt::join(keys, ", ")));
    }
  }

  const toml::node& field(const toml::table& fields, std::string_view key) const {
    const toml::node* node = fields.get(key);
    if (node == nullptr) fail(fields.source(), fmt::format("'{}' is missing", key));
    return *node;
  }

  const toml::table& table(const toml::node& node) const {
    if (!node.is_table()) fail(node.source(), "expected a table");
    return *node.as_table();
  }

  std::string text(const toml::node& node) const {
    if (!node.is_string()) fail(node.source(), "expected text in quotes");
    return node.as_string()->get();
  }

  std::string choice(const toml::node& node, std::string_view what, const Names& choices) const {
    std::string value = text(node);
    if (std::find(choices.begin(), choices.end(), value) == choices.end()) {
      fail(node.source(), fmt::format("unknown {} '{}'", what, value),
           fmt::format("Choose from: {}.", fmt::join(choices, ", ")));
    }
    return value;
  }

  int count(const toml::node& node) const {
    const int64_t value = node.value_exact<int64_t>().value_or(0);
    if (value < 1 || value > (1 << 24)) fail(node.source(), "expected a positive whole number");
    return static_cast<int>(value);
  }

  double quantity(const toml::node& node, std::span<const Suffix> suffixes) const {
    std::istringstream words(node.value_or(std::string()));
    words.imbue(std::locale::classic());
    double number = 0;
    std::string suffix;
    words >> number >> suffix;
    Names names;
    for (const auto& [name, scale] : suffixes) {
      const bool in_range = number * scale >= 1 && number * scale < 0x1p60;
      if (name == suffix && in_range && words.eof()) return number * scale;
      names.push_back(name);
    }
    fail(node.source(), "expected a positive number and its unit",
         fmt::format("Write it like \"2 {}\". The units here are: {}.", names[1],
                     fmt::join(names, ", ")));
  }

  int64_t size(const toml::node& node) const {
    return static_cast<int64_t>(quantity(node, kSizes));
  }

  std::vector<std::string> features(const toml::node& node, bool gpu) const {
    if (!node.is_array()) fail(node.source(), "expected a list of features");
    std::set<std::string_view> known;
    if (gpu) known = {"sm_80", "sm_89", "sm_90", "sm_90a"};
    for (const Handle<Instruction>& entry : instruction_table()) {
      if (entry->feature.starts_with("sm_") == gpu) known.insert(entry->feature);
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

  std::string_view text_;
  std::string path_;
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
