// The description of a machine. The built-in ones are the files in machines/.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "arch/instruction.h"

namespace smalti {

enum class MachineKind : uint8_t { Gpu, Cpu, Mesh };

struct Mesh;

/// A GPU has "registers", "shared", "l2" and "dram"; a CPU has "l1", "l2", "l3" and "dram";
/// a mesh has "scratchpad" and "dram".
struct MemoryLevel {
  std::string name;
  int64_t bytes = 0;
  double bytes_per_second = 0;  ///< 0 where it is not known.
  bool per_core = false;
};

/// An execution unit that table entries issue on.
struct Unit {
  std::string name;
  int count = 1;       ///< In a core.
  std::string shares;  ///< If it has no ports of its own, the unit on whose ports it issues.
};

struct Machine {
  std::string name;
  MachineKind kind = MachineKind::Gpu;
  std::string architecture;  ///< "sm_90a", "x86_64", "aarch64".
  int cores = 1;             ///< A GPU's multiprocessors.
  double hertz = 0;
  std::vector<MemoryLevel> memories;
  std::vector<Unit> units;
  /// Names the table entries that the machine has, as its file lists them. A GPU's are those of
  /// `gpu_features`. Every CPU has "portable".
  std::vector<std::string> features;
  int64_t shared_bytes_per_block = 0;  ///< Of a GPU.
  int threads_per_core = 1;
  int warp_size = 32;  ///< Of a GPU.
  /// A GPU's operations a second, as its maker states them: "vector" for float32 multiply-adds, and
  /// "float16", "float8" and the like for its matrix units.
  std::map<std::string, double, std::less<>> peaks;
  /// The (m, n, k) of a GPU's 16-bit matrix instruction, where the table has no entries for it.
  Shape matrix_shape;
  /// The cost model's fitted constants, as far as its file gives them: see cost/coefficients.h.
  std::map<std::string, double, std::less<>> constants;
  std::shared_ptr<const Mesh> mesh;        ///< Of a mesh: see arch/mesh.h.
  std::vector<Handle<Instruction>> added;  ///< The entries that its file adds to the table.

  /// Reads a machine file. A mistake in it is a CompileError at its line.
  static Machine load(const std::string& path);
  /// The same, for the text of a file.
  static Machine parse(std::string_view text, const std::string& path);

  /// Whether it lists the feature, or one that includes it. A GPU's passes ask `offers` instead.
  bool has(std::string_view feature) const;
  /// Whether it has an entry of the table with that meaning.
  bool offers(Meaning meaning) const;
  /// Whether it has the entry of that name, which must be in the table.
  bool offers(const std::string& entry) const;
  /// False for a GPU that is described only to get hints.
  bool has_back_end() const;
  /// The level with that name, which must exist.
  const MemoryLevel& memory(std::string_view level) const;
  /// How many of the unit a core has: 1 if the description does not say.
  int unit_count(std::string_view unit) const;
  /// The machine's entries with that meaning.
  std::vector<Handle<Instruction>> instructions(Meaning meaning, bool sparse = false) const;
  /// Everything about the machine that generated code depends on, for cache keys.
  std::string fingerprint() const;
};

struct GpuFeature {
  std::string_view name;
  std::vector<std::string_view> includes;  ///< All the others that come with it.
};

/// What a GPU's file may list. docs/carver.md says what each gives.
const std::vector<GpuFeature>& gpu_features();
/// The GPUs in machines/, with or without a back end.
const std::vector<Machine>& built_in_gpus();
/// 90 for "sm_90" or "sm_90a", and 0 for what is not the name of an NVIDIA architecture.
int compute_capability(std::string_view architecture);
/// The built-in GPU of an architecture, or else the nearest earlier one under that name. From sm_90
/// on, a name without the suffix "a" or "f" has only what later chips run too. One before sm_75, or
/// of another maker, is a CompileError.
Machine gpu_machine(std::string_view architecture);
/// The CPU that this process runs on.
const Machine& host_machine();

}  // namespace smalti
