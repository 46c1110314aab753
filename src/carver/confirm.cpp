#include "carver/confirm.h"

#include "cpu/compile.h"
#include "cuda/lower.h"
#include "driver/compile.h"
#include "passes/sparse_products.h"
#include "plan/carry_out.h"
#include "plan/pins.h"
#include "plan/planner.h"

namespace smalti::carver {
namespace {

/// The fields whose choice depends on sizes or on the machine's speeds.
Plan priced_fields(const Plan& plan) {
  Plan fields{.split = plan.split,
              .tail = plan.tail,
              .cluster = plan.cluster,
              .order = plan.order,
              .realign = plan.realign,
              .shift = plan.shift};
  if (cost::swaps_operands(plan)) fields.cover = {"swapped"};
  return fields;
}

}  // namespace

Confirmed confirm(const Function& function, const cost::Sizes& sizes, const cost::Model& model) {
  const Machine& machine = model.machine();
  const bool on_gpu = machine.kind == MachineKind::Gpu;
  Confirmed confirmed{function};
  std::vector<std::optional<cost::KernelWork>> works;
  for (Kernel& kernel : confirmed.function.kernels) {
    works.push_back(work_of(function, kernel, cost::freedom_of(function, kernel), sizes));
    if (works.back() && on_gpu)
      kernel.plan = priced_fields(plan::choose(*works.back(), model).wish).with(kernel.plan);
  }
  if (machine.has_back_end()) {
    const Function canonical = canonical_form(confirmed.function, DeviceKind::Cpu).function;
    const Function planned = plan::carry_out_plans(
        on_gpu ? canonical : expand_sparse_products(canonical), machine, model.options());
    const Function fitted = (on_gpu ? cuda::fit : cpu::lower)(planned, machine, model.options());
    confirmed.plans = plan::plans_of(function, fitted, machine, model.options());
  }
  for (size_t i = 0; i < works.size(); ++i) {
    Plan& pins = confirmed.function.kernels[i].plan;
    const bool is_known = i < confirmed.plans.size();
    if (is_known && on_gpu) pins = priced_fields(confirmed.plans[i]).with(function.kernels[i].plan);
    if (!works[i]) continue;
    const plan::Choice choice = is_known ? plan::price(*works[i], confirmed.plans[i], model)
                                         : plan::choose(*works[i], model);
    confirmed.estimate.add(choice.estimate);
  }
  return confirmed;
}

}  // namespace smalti::carver
