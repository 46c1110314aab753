#include "cuda/lower.h"

#include <fmt/format.h>

#include <algorithm>

#include "cuda/passes.h"
#include "cuda/pipeline/unevenness.h"
#include "cuda/tiles/layouts_by_parts.h"
#include "ir/names.h"
#include "ir/walk.h"
#include "passes/pack_buffers.h"
#include "passes/simplify.h"
#include "plan/fill.h"
#include "plan/rules.h"

namespace smalti::cuda {
namespace {

struct Step {
  const char* name;
  void (*run)(Lowering&);
};

/// Now that it is known what a block takes, the plan gets the fields that were open.
void settle_plan(Lowering& state) {
  if (state.has_producer && !state.machine.offers(Meaning::RegistersGrow) &&
      state.footprint.fragment_registers + kWorkingRegisters >
          cost::consumer_registers(state.machine, state.consumer_threads(),
                                   state.resident_blocks)) {
    throw CompileError(state.kernel.location,
                       "the fragments would spill, as the target has no setmaxnreg");
  }
  Plan& settled = state.kernel.plan;
  settled.threads = state.consumer_threads();
  settled.producer = state.has_producer;
  settled.persistent = state.persistent;
  settled.cluster = {state.cluster[0], state.cluster[1]};
  settled.early_launch = plan::launches_early(settled, state.machine, state.resident_blocks);
  if (state.kernel.launch.cluster > 1 && !state.persistent) {
    settled.order = BlockOrder{};
  } else if (!settled.order || settled.order->panel == 0) {
    const bool is_uneven = find_unevenness(state.kernel).axis >= 0;
    settled.order = {is_uneven ? BlockOrder::Kind::LongestFirst : BlockOrder::Kind::Grid};
  }
}

/// A shuffle tells the native compiler that the warp's number is the same in all its lanes.
void name_warp(Lowering& state) {
  Kernel& kernel = state.kernel;
  if (!state.has_producer &&
      !contains(kernel.body, [](const Stmt& stmt) { return as_async_gemm(stmt) != nullptr; }))
    return;
  const Expr number = kernel.thread / state.machine.warp_size;
  kernel.body.emplace(kernel.body.begin(), kernel.location,
                      WarpExchange{Exchange::Index, state.warp, number, 0});
}

/// After these, the plan is complete and the kernel is known to fit.
const std::vector<Step>& fitting_steps() {
  static const std::vector<Step> list{
      {"order_branches", order_branches},
      {"expand_scans", expand_scans},
      {"forward_variables", forward_variables},
      {"normalise", normalise},
      {"reshape_loops", reshape_loops},
      {"orient_tiles", orient_tiles},
      {"keep_in_registers", keep_in_registers},
      {"confine_fragments", confine_fragments},
      {"forward_factors", forward_factors},
      {"cover_products", cover_products},
      // Matrix instructions fix layouts, and everything else adapts to them.
      {"select_matrix_instructions", select_matrix_instructions},
      {"forward_stores", forward_stores},
      {"branch_on_alignment", branch_on_alignment},
      {"choose_shared_layouts", choose_shared_layouts},
      {"check_described_loads", check_described_loads},
      {"set_stages", set_stages},
      {"copy_pages", copy_pages},
      // The producer takes the copies that TMA can do, and cp.async takes what is left.
      {"specialise_warps", specialise_warps},
      {"pipeline_copies", pipeline_copies},
      {"prefetch_loads", prefetch_loads},
      {"overlap_loads", overlap_loads},
      {"infer_layouts", infer_layouts},
      {"bind_loops", bind_loops},
      {"skip_idle_masks", skip_idle_masks},
      {"expand_reductions", expand_reductions},
      {"choose_scratch_layouts", choose_shared_layouts},
      {"rotate_loops", rotate_loops},
      // Barriers must know which tiles share memory, and waits must know where barriers are.
      {"plan_shared_memory", plan_shared_memory},
      {"settle_plan", settle_plan},
  };
  return list;
}

const std::vector<Step>& finishing_steps() {
  static const std::vector<Step> list{
      {"insert_barriers", insert_barriers},
      {"place_waits", place_waits},
      {"name_warp", name_warp},
      // Takes the shared memory that is left.
      {"stage_stores", stage_stores},
      {"lower_matrix_products", lower_matrix_products},
      {"distribute_loops", distribute_loops},
      {"share_loads", share_loads},
      {"lift_loads_from_branches", lift_loads_from_branches},
      {"flatten_buffers", flatten_buffers},
      {"synchronise_copies", synchronise_copies},
      {"widen_in_words", widen_in_words},
      {"select_scalar_forms", select_scalar_forms},
      {"convert_branches", convert_branches},
      {"unroll_loops", unroll_loops},
      {"select_registers", select_registers},
      {"isolate_counters", isolate_counters},
      {"cover_functions", cover_functions},
      // Last, so that the passes above know the ranges of the program's own block indices.
      {"schedule_blocks", schedule_blocks},
      {"prepare_launch", prepare_launch},
  };
  return list;
}

Lowering run_steps(Lowering state, const std::vector<Step>& steps) {
  Function alone = state.function;
  std::vector<Pass> passes;
  passes.reserve(steps.size());
  for (const Step& step : steps) {
    passes.push_back({step.name, [&](const Function&) {
                        step.run(state);
                        alone.kernels = {state.kernel};
                        return alone;
                      }});
  }
  run_passes(alone, passes);
  return state;
}

/// A grid too small to fill the machine gets larger blocks, if the program cannot tell.
std::optional<Lowering> fit_with_filling_threads(const Lowering& start) {
  const int threads = plan::threads_to_fill(start.kernel, start.machine);
  if (start.kernel.plan.threads || threads == start.kernel.threads) return std::nullopt;
  Lowering wider = start;
  wider.kernel.threads = threads;
  wider.note(start.kernel.location,
             fmt::format("the block has {} threads and not {}, since the grid is small", threads,
                         start.kernel.threads));
  try {
    // A producer hides the wait for memory already, and would leave no room for a second block.
    const Lowering filling = run_steps(wider, fitting_steps());
    return filling.has_producer ? std::nullopt : std::optional(filling);
  } catch (const CompileError&) {
    return std::nullopt;  // Other layouts may need more shared memory than there is.
  }
}

/// Where fragments would spill and the program cannot tell, twice the threads share them.
Lowering fit_with_enough_threads(const Lowering& start) {
  if (const auto filling = fit_with_filling_threads(start)) return *filling;
  Lowering asked = run_steps(start, fitting_steps());
  if (start.kernel.plan.threads ||
      !plan::wants_more_threads(start.kernel.threads, asked.footprint) ||
      !plan::ignores_thread_count(start.kernel)) {
    return asked;
  }
  Lowering wider = start;
  wider.kernel.threads *= 2;
  wider.note(start.kernel.location,
             fmt::format("the block has {} threads, since its fragments would spill from {}",
                         wider.kernel.threads, start.kernel.threads));
  try {
    Lowering doubled = run_steps(wider, fitting_steps());
    const bool helps = doubled.footprint.fragment_registers < asked.footprint.fragment_registers;
    return helps ? doubled : asked;
  } catch (const CompileError&) {
    return asked;  // Other layouts may need more shared memory than there is.
  }
}

/// Runs `finish` on the kernel once it fits. A producer's tiles are all live from the start, so a
/// kernel may fit only without one.
Lowering fit_and(Lowering start, const std::vector<Step>& finish) {
  try {
    return run_steps(fit_with_enough_threads(start), finish);
  } catch (const CompileError& error) {
    if (start.kernel.plan.producer || !plan::allows_producer(start.machine, start.options)) throw;
    start.kernel.plan.producer = false;
    start.note(start.kernel.location, "there is no producer warp, since with one " + error.cause());
    return run_steps(fit_with_enough_threads(start), finish);
  }
}

/// The parts of float32 factors take shared memory, which a kernel may not have to spare.
Lowering fit_with_any_covers(Lowering start, const std::vector<Step>& finish) {
  try {
    return fit_and(start, finish);
  } catch (const CompileError&) {
    const auto is_single = [](const Stmt& stmt) {
      return stmt.kind() == StmtKind::Gemm && stmt.as<Gemm>()->a.type() == kFloat32;
    };
    if (!contains(start.kernel.body, is_single)) throw;
    start.may_split_factors = false;
    return fit_and(start, finish);
  }
}

/// As a last resort, other layouts may need no shared memory to convert between them.
Lowering fit_with_any_layouts(const Lowering& start, const std::vector<Step>& finish) {
  try {
    return fit_with_any_covers(start, finish);
  } catch (const CompileError& error) {
    if (!uses_fragments_by_parts(start.kernel)) throw;
    std::vector<Step> steps = fitting_steps();
    std::ranges::find(steps, &infer_layouts, &Step::run)->run = infer_layouts_by_parts;
    try {
      Lowering plain = start;
      plain.may_split_factors = false;
      return run_steps(run_steps(plain, steps), finish);
    } catch (const CompileError&) {
      throw error;
    }
  }
}

/// The stages that the planner added are the first thing to give up.
Lowering fit_with_any_stages(Lowering start, const std::vector<Step>& finish) {
  if (start.kernel.fewest_stages > 0) {
    try {
      return run_steps(fit_with_enough_threads(start), finish);
    } catch (const CompileError&) {
      start.kernel.plan.stages = start.kernel.fewest_stages;
    }
  }
  return fit_with_any_layouts(start, finish);
}

Function lower_and(const Function& function, const Machine& machine, const CompileOptions& options,
                   const std::vector<Step>& finish) {
  const Function versions = run_passes(
      function, {{"specialise_alignment", specialise_alignment},
                 {"widen_tile_operations", widen_tile_operations},
                 {"pack_buffers", [](const Function& each) { return pack_buffers(each, true); }},
                 {"simplify", [](const Function& each) { return simplify(each); }}});
  Function result = versions;
  NameTable symbols("_kernel");
  for (Kernel& kernel : result.kernels) {
    const Lowering state = fit_with_any_stages({versions, machine, options, kernel}, finish);
    kernel = state.kernel;
    kernel.name = symbols.fresh(kernel.name);
    result.notes.insert(result.notes.end(), state.notes.begin(), state.notes.end());
  }
  return result;
}

}  // namespace

Function lower(const Function& function, const Machine& machine, const CompileOptions& options) {
  return lower_and(function, machine, options, finishing_steps());
}

Function fit(const Function& function, const Machine& machine, const CompileOptions& options) {
  return lower_and(function, machine, options, {});
}

}  // namespace smalti::cuda
