#include "arch/instruction.h"

#include <unordered_map>

#include "arch/mesh.h"

namespace smalti {

const std::vector<Handle<Instruction>>& instruction_table() {
  static const std::vector<Handle<Instruction>> table = [] {
    std::vector<Handle<Instruction>> entries;
    for (const auto family : {gpu_matrix_instructions, gpu_memory_instructions,
                              gpu_scalar_instructions, cpu_instructions, mesh_instructions}) {
      for (Instruction& entry : family()) {
        std::string name = entry.name;
        entries.push_back({std::make_shared<const Instruction>(std::move(entry)), std::move(name)});
      }
    }
    return entries;
  }();
  return table;
}

const Handle<Instruction>& instruction_named(const std::string& name) {
  static const auto index = [] {
    std::unordered_map<std::string, const Handle<Instruction>*> entries;
    for (const Handle<Instruction>& entry : instruction_table()) entries[entry.text] = &entry;
    return entries;
  }();
  const auto found = index.find(name);
  if (found == index.end()) internal_error("the instruction table has no " + name);
  return *found->second;
}

}  // namespace smalti
