// The wide instructions that move an element's run between memory and registers. Each function
// gives nothing if the run has no wide form.
#pragma once

#include "cuda/threads/vectorise.h"

namespace smalti::cuda {

/// What a Load or an Address names over the lanes of a run.
struct RunOf {
  Lowering& state;
  const Run& run;
  Analyzer& analyzer;
  Expr element;
};

/// The longest piece of the run that is contiguous and aligned; 1 if there is none.
int64_t width_of(const RunOf& run);
/// From or to `held`, a Local array with an element for each lane.
std::optional<Block> move_run(const RunOf& run, const Buffer& held, bool stores);
/// Atomic additions of several elements at once.
std::optional<Block> add_run(const RunOf& run, const Buffer& held);
/// cp.async to `target`, which gets zeros outside the tensor and where `condition` fails.
std::optional<Block> copy_run_async(const RunOf& run, const Expr& target, const Expr& condition);

}  // namespace smalti::cuda
