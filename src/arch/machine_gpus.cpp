// The built-in GPUs: the files in machines/, which the build embeds.
#include <fmt/format.h>

#include <charconv>

#include "arch/machine.h"

namespace smalti {
namespace {

const std::vector<Machine>& built_in_machines() {
  static const std::vector<Machine> machines = [] {
    const std::vector<std::pair<std::string, std::string_view>> files{
#include "embedded/machines.inc"
    };
    std::vector<Machine> parsed;
    parsed.reserve(files.size());
    for (const auto& [name, text] : files) parsed.push_back(Machine::parse(text, name));
    return parsed;
  }();
  return machines;
}

/// 90 for "sm_90" or "sm_90a", and 0 for what is not an architecture's name.
int compute_capability(std::string_view architecture) {
  if (!architecture.starts_with("sm_")) return 0;
  if (architecture.ends_with('a') || architecture.ends_with('f')) architecture.remove_suffix(1);
  const char* end = architecture.data() + architecture.size();
  int number = 0;
  return std::from_chars(architecture.data() + 3, end, number).ptr == end ? number : 0;
}

}  // namespace

Machine gpu_machine(std::string_view architecture) {
  for (const Machine& machine : built_in_machines()) {
    if (machine.kind == MachineKind::Gpu && machine.architecture == architecture) return machine;
  }
  const int capability = compute_capability(architecture);
  if (capability != 87 && capability < 90) {
    throw CompileError({}, fmt::format("'{}' is not a supported GPU architecture", architecture),
                       "Choose sm_80, sm_86, sm_89, sm_90a or a later one.");
  }
  Machine machine = gpu_machine(capability == 87 ? "sm_86" : "sm_89");
  machine.name = machine.architecture = architecture;
  return machine;
}

}  // namespace smalti
