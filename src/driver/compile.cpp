#include "driver/compile.h"

#include <limits>

#include "cuda/meet_grid.h"
#include "ir/verifier.h"
#include "passes/access.h"
#include "passes/canonical.h"
#include "passes/split_kernels.h"
#include "plan/carry_out.h"
#include "plan/pins.h"
#include "runtime/cuda_driver.h"

namespace smalti {
namespace {

Function checked(const Function& function) {
  verify(function);
  return run_passes(function, canonical_passes());
}

Function split(const Function& whole) {
  return run_passes(whole, {{"split_kernels", split_kernels}});
}

Function canonical_of(const Function& function) { return split(checked(function)); }

/// With its grid barriers inside its kernels, if every GPU that is present has room for that. It
/// has the workspaces of the `split` form, which a call in place takes.
std::optional<Function> in_one_launch(Function whole, const Function& split, const Target& target) {
  if (!target.follows_gpu || target.backend != Backend::Cuda || !split.schedule.empty() ||
      split.kernels.size() == whole.kernels.size())
    return std::nullopt;
  int processors = std::numeric_limits<int>::max();
  for (int device = 0; device < cuda_device_count(); ++device)
    processors =
        std::min(processors, CudaDriver::get().attribute(device, CudaDriver::kMultiprocessorCount));
  whole.workspaces = split.workspaces;
  return cuda_device_count() > 0 ? cuda::meet_grid(std::move(whole), processors) : std::nullopt;
}

/// `changed` may have more workspaces and requirements.
Signature signature_of(const Function& function, const Function& changed, DeviceKind device,
                       const std::vector<int>& outputs) {
  BufferSet written;
  const Function marked = find_read_only_pointers(function);
  for (const Kernel& kernel : marked.kernels) written.merge(effects_of(kernel.body).writes);
  Function called = function;
  called.workspaces = changed.workspaces;
  called.requirements = changed.requirements;
  return {called, outputs, written, device};
}

}  // namespace

CanonicalFunction canonical_form(const Function& function, DeviceKind device,
                                 const std::vector<int>& outputs) {
  Function canonical = canonical_of(function);
  return {signature_of(function, canonical, device, outputs), std::move(canonical)};
}

CanonicalFunction planned_form(const Function& function, const Target& target,
                               const CompileOptions& options) {
  Function planned = planned_for(canonical_of(function), target, options);
  return {signature_of(function, planned, target.device(), {}), std::move(planned)};
}

CompiledFunction compile(const Function& function, const Target& target,
                         const CompileOptions& options, const std::vector<int>& outputs) {
  const Function whole = checked(function);
  Function canonical = split(whole);
  const std::optional<Function> joined = in_one_launch(whole, canonical, target);
  const Function planned = planned_for(joined.value_or(canonical), target, options);
  Signature signature = signature_of(function, planned, target.device(), outputs);
  auto [executable, lowered] = run_backend(planned, target, options);
  std::vector<Plan> plans;
  if (!lowered.kernels.empty()) plans = plan::plans_of(function, lowered, target.machine, options);
  return {std::move(signature), std::move(executable),
          std::make_unique<InPlaceForms>(std::move(canonical), target, options,
                                         !joined && plan::is_as_written(planned)),
          std::move(plans)};
}

const Executable& CompiledFunction::executable_for(const Arguments& arguments) const {
  if (arguments.same_views().empty()) return *executable;
  if (!in_place) {
    const auto& [written, other] = arguments.same_views().front();
    arguments.refuse(signature.tensor(written)->name,
                     "is written, and is the same tensor as " + signature.tensor(other)->name);
  }
  const Executable* form = in_place->form_for(arguments);
  return form != nullptr ? *form : *executable;
}

}  // namespace smalti
