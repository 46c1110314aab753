// Executes the programs of a mesh's cores, step by step and packet by packet. It knows nothing of
// mappings or of the analytical model: only the programs, and the machine.
#pragma once

#include "mesh/plan/program.h"
#include "runtime/executable.h"

namespace smalti::mesh {

/// A time, in cycles, in which a part of a core works, or has messages under way.
struct Span {
  int column = 0;
  int row = 0;
  Role role = Role::Compute;
  double start = 0;
  double end = 0;
};

struct Simulation {
  double cycles = 0;
  int64_t dram_bytes = 0;
  std::vector<int64_t> link_bytes;  ///< By Mesh::link.
  std::vector<int64_t> channel_bytes;
  std::map<std::string, int64_t> calls;  ///< That the compute kernels make, by their entries.
  std::vector<Span> timeline;            ///< Spans that are very close are joined.
};

/// Runs the programs one after another. With a `call`, the cores move and compute its tensors;
/// with none, they only take the time.
///
/// Raises CheckError for a deadlock, for buffers that do not fit the scratchpad, and for a step
/// that touches an entry of a circular buffer that is not its own.
Simulation simulate(const std::vector<Program>& programs, const Call* call);

}  // namespace smalti::mesh
