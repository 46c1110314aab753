#include "arch/machine.h"

#include <fmt/format.h>

#include <algorithm>

namespace smalti {

const std::vector<GpuFeature>& gpu_features() {
  static const std::vector<GpuFeature> all{
      {"sm_75"},
      {"sm_80", {"sm_75"}},
      {"sm_89"},
      {"sm_90", {"clusters", "dependent_launch", "multicast", "stmatrix", "tma", "vector_atomics"}},
      {"sm_90a", {"setmaxnreg"}},
      {"clusters"},
      {"dependent_launch"},
      {"multicast", {"clusters", "tma"}},
      {"setmaxnreg"},
      {"stmatrix"},
      {"tma"},
      {"vector_atomics"},
  };
  return all;
}

bool Machine::has(std::string_view feature) const {
  const auto lists = [&](std::string_view name) { return std::ranges::count(features, name) != 0; };
  return lists(feature) ||
         (kind == MachineKind::Gpu && std::ranges::any_of(gpu_features(), [&](const auto& wider) {
            return std::ranges::count(wider.includes, feature) != 0 && lists(wider.name);
          }));
}

bool Machine::offers(const std::string& entry) const {
  return has(instruction_named(entry)->feature);
}

bool Machine::offers(Meaning meaning) const {
  return std::ranges::any_of(instruction_table(), [&](const Handle<Instruction>& entry) {
    return entry->meaning == meaning && has(entry->feature);
  });
}

bool Machine::has_back_end() const {
  return kind != MachineKind::Gpu || !features.empty() || compute_capability(architecture) >= 80;
}

const MemoryLevel& Machine::memory(std::string_view level) const {
  for (const MemoryLevel& candidate : memories) {
    if (candidate.name == level) return candidate;
  }
  internal_error(fmt::format("{} has no memory called {}", name, level));
}

int Machine::unit_count(std::string_view unit) const {
  for (const Unit& candidate : units) {
    if (candidate.name == unit) return candidate.count;
  }
  return 1;
}

std::vector<Handle<Instruction>> Machine::instructions(Meaning meaning, bool sparse) const {
  std::vector<Handle<Instruction>> found;
  for (const Handle<Instruction>& entry : instruction_table()) {
    if (entry->meaning == meaning && entry->is_sparse == sparse && has(entry->feature))
      found.push_back(entry);
  }
  for (const Handle<Instruction>& entry : added) {
    if (entry->meaning == meaning && !sparse) found.push_back(entry);
  }
  return found;
}

std::string Machine::fingerprint() const {
  std::string text = fmt::format("{} cores={} threads={} shared={}", architecture, cores,
                                 threads_per_core, shared_bytes_per_block);
  for (const std::string& feature : features) text += " +" + feature;
  for (const Unit& unit : units) text += fmt::format(" {}*{}", unit.name, unit.count);
  for (const Handle<Instruction>& entry : added)
    text += fmt::format(" +{}/{}:{}", entry->name, entry->interval, entry->spelling);
  for (const MemoryLevel& level : memories) {
    if (level.name == "dram") continue;
    text += fmt::format(" {}={}{}", level.name, level.bytes, level.per_core ? "/core" : "");
  }
  return text;
}

}  // namespace smalti
