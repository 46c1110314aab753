// Finds the best ways to run a function on a mesh.
#pragma once

#include "mesh/plan/model.h"
#include "mesh/plan/program.h"
#include "runtime/executable.h"

namespace smalti::mesh {

/// Which plans to search. The others are the fixed dataflows that libraries write by hand.
enum class Family : uint8_t {
  Any,
  NoReuse,      ///< Every block loads for itself.
  Multicast1D,  ///< One axis of the grid over all the cores, and a single sender.
  Multicast2D,  ///< One axis along the rows, one along the columns, and senders at their starts.
};

struct PlanOptions {
  size_t topk = 1;
  Family family = Family::Any;
  bool fast_math = false;
  int fidelity = 0;  ///< The phases of each product, from 1 to 4; or 0 to go by `fast_math`.
  /// Of the function's sizes and integer parameters.
  std::map<std::string, int64_t> sizes;
  /// The bits of the tensors that are to be held as block floats.
  std::map<std::string, int> block_floats;
  /// What tables may hold, in row-major order.
  std::map<std::string, std::vector<int32_t>> examples;
};

struct KernelPlan {
  std::shared_ptr<const Dataflow> flow;
  Placement placement;
  Prediction prediction;
};

struct Plan {
  std::shared_ptr<const Setting> setting;
  std::vector<KernelPlan> kernels;

  Prediction prediction() const;
  std::vector<Program> programs() const;
  std::vector<Note> notes() const;
  /// Raises ArgumentError if a call's sizes are not those that the plan was made for.
  void check(const Call& call) const;
};

/// The best plans, the best first. `function` has been through the canonical passes.
std::vector<Plan> plan(const Function& function, const Machine& machine,
                       const PlanOptions& options);

/// Runs each call in the simulator, by the best plan for its sizes.
std::unique_ptr<Executable> compile(const Function& function, const Machine& machine,
                                    bool fast_math);

}  // namespace smalti::mesh
