// The planner. It proposes the plans that a kernel's program allows, has the cost model price each,
// and chooses the cheapest. Compiling, Carver and the operators all choose in this way.
#pragma once

#include "plan/forecast.h"

namespace smalti::plan {

/// What a further kernel in a call costs beside the GPU's own time: a launch and a workspace.
inline constexpr double kHostSeconds = 0.7e-6;

struct Choice {
  /// The pins, and the fields that were chosen by price. `rules.h` settles those that are open.
  Plan wish;
  Outcome outcome;
  cost::Estimate estimate;
  double cost = 0;  ///< Of a chosen plan: its seconds, with the margin by which it had to win.
};

/// The plans worth pricing that keep the work's pins. The first changes the program least.
std::vector<Plan> propose(const cost::KernelWork& work, const cost::Model& model);
Choice price(const cost::KernelWork& work, const Plan& wish, const cost::Model& model);
Choice choose(const cost::KernelWork& work, const cost::Model& model);
/// The chosen plan with a deeper pipeline, if that is priced lower and takes only shared memory
/// that would be idle. Carver does without this, since it tries each number of stages as a program.
Plan with_more_stages(const cost::KernelWork& work, const Choice& chosen, const cost::Model& model);

/// The time of a function's kernels, each under the plan that would be chosen.
cost::Estimate predict(const cost::Workload& workload, const cost::Model& model);

}  // namespace smalti::plan
