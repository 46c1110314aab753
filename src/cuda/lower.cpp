#include "cuda/lower.h"

#include "cuda/passes.h"
#include "ir/names.h"
#include "passes/simplify.h"

namespace smalti::cuda {
namespace {

struct Step {
  const char* name;
  void (*run)(Lowering&);
};

const std::vector<Step>& steps() {
  static const std::vector<Step> list{
      {"expand_scans", expand_scans},
      {"normalise", normalise},
      {"confine_fragments", confine_fragments},
      // Matrix instructions fix layouts, and everything else adapts to them.
      {"select_matrix_instructions", select_matrix_instructions},
      {"forward_stores", forward_stores},
      {"choose_shared_layouts", choose_shared_layouts},
      // The producer takes the copies that TMA can do, and cp.async takes what is left.
      {"specialise_warps", specialise_warps},
      {"pipeline_copies", pipeline_copies},
      {"infer_layouts", infer_layouts},
      {"bind_loops", bind_loops},
      {"skip_idle_masks", skip_idle_masks},
      {"expand_reductions", expand_reductions},
      {"choose_scratch_layouts", choose_shared_layouts},
      {"rotate_loops", rotate_loops},
      // Barriers must know which tiles share memory, and waits must know where barriers are.
      {"plan_shared_memory", plan_shared_memory},
      {"insert_barriers", insert_barriers},
      {"place_waits", place_waits},
      // Takes the shared memory that is left.
      {"stage_stores", stage_stores},
      {"lower_matrix_products", lower_matrix_products},
      {"distribute_loops", distribute_loops},
      {"flatten_buffers", flatten_buffers},
      {"select_scalar_forms", select_scalar_forms},
      // Last, so that the passes above know the ranges of the program's own block indices.
      {"schedule_blocks", schedule_blocks},
      {"prepare_launch", prepare_launch},
  };
  return list;
}

Kernel lower_kernel(Lowering& state) {
  Function alone = state.function;
  std::vector<Pass> passes;
  for (const Step& step : steps()) {
    passes.push_back({step.name, [&](const Function&) {
                        step.run(state);
                        alone.kernels = {state.kernel};
                        return alone;
                      }});
  }
  return run_passes(alone, passes).kernels[0];
}

}  // namespace

Function lower(const Function& function, const Machine& machine, const CompileOptions& options) {
  const Function variants =
      run_passes(function, {{"specialise_alignment", specialise_alignment},
                            {"simplify", [](const Function& each) { return simplify(each); }}});
  Function result = variants;
  NameTable symbols("_kernel");
  for (Kernel& kernel : result.kernels) {
    Lowering state{variants, machine, options, kernel};
    kernel = lower_kernel(state);
    kernel.name = symbols.fresh(kernel.name);
    result.notes.insert(result.notes.end(), state.notes.begin(), state.notes.end());
  }
  return result;
}

}  // namespace smalti::cuda
