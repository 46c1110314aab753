#include "driver/targets.h"

#include <fmt/format.h>

#include <cctype>

#include "arch/mesh.h"
#include "cpu/compile.h"
#include "cuda/lower.h"
#include "cuda/print/source.h"
#include "emulate/emulator.h"
#include "interpret/interpreter.h"
#include "mesh/plan/planner.h"
#include "passes/drop_gpu_hints.h"
#include "passes/sparse_products.h"
#include "plan/carry_out.h"
#include "runtime/cuda_driver.h"
#include "runtime/cuda_executable.h"
#include "runtime/scheduled_executable.h"
#include "runtime/system.h"

namespace smalti {
namespace {

/// The calling thread's GPU if it passes the test, or else the first that does.
std::optional<int> find_gpu(bool (*test)(const std::string&)) {
  if (cuda_device_count() == 0) return std::nullopt;
  const int current = CudaDriver::get().current_device();
  if (test(cuda_device_architecture(current))) return current;
  for (int device = 0; device < cuda_device_count(); ++device) {
    if (test(cuda_device_architecture(device))) return device;
  }
  return std::nullopt;
}

bool has_back_end(const std::string& architecture) {
  return compute_capability(architecture) >= kOldestCapability;
}

bool is_usable(const std::string& architecture) {
  return has_back_end(architecture) && nvrtc_serves(architecture);
}

std::string overriding_target() { return environment("SMALTI_TARGET"); }

}  // namespace

Target Target::parse(std::string name) {
  if (const std::string chosen = overriding_target(); !chosen.empty()) name = chosen;
  if (name == "auto") {
    const auto gpu = find_gpu(is_usable);
    const Target found = on(gpu ? Device{DeviceKind::Cuda, *gpu} : Device{});
    return {found.backend, found.machine, true, true};
  }
  if (name == "reference") return {};
  if (name == "cpu") return {Backend::Cpu, host_machine()};
  if (name == "emulator") return {Backend::Emulator, gpu_machine("sm_90a")};
  if (name == "cuda") {
    if (cuda_device_count() > 0) {
      const Device gpu{DeviceKind::Cuda, find_gpu(has_back_end).value_or(0)};
      return {Backend::Cuda, on(gpu).machine, false, true};
    }
    throw CompileError(
        {}, "the target is \"cuda\", and no NVIDIA GPU or driver was found",
        "Install the NVIDIA driver, name an architecture (\"cuda:sm_90a\") to compile "
        "without a GPU, or run on \"emulator\" or \"cpu\".");
  }
  const std::string architecture = name.substr(name.find(':') + 1);
  if (name.starts_with("cuda:")) return {Backend::Cuda, gpu_machine(architecture)};
  if (name.starts_with("emulator:")) return {Backend::Emulator, gpu_machine(architecture)};
  if (name.starts_with("mesh:")) return {Backend::Mesh, mesh_machine(architecture)};
  throw CompileError({}, "there is no target \"" + name + "\"",
                     "The targets are auto, cpu, cuda, cuda:sm_90a and the like, emulator, "
                     "emulator:sm_80 and the like, mesh:wormhole, mesh:blackhole, and reference.");
}

Target Target::of(const Machine& machine) {
  if (!overriding_target().empty()) return parse("");
  if (machine.kind == MachineKind::Mesh) return {Backend::Mesh, machine};
  if (!machine.has_back_end()) {
    throw CompileError({}, "there is no back end for the " + machine.name,
                       "It gets hints only. Compile for an NVIDIA GPU from sm_75 on, or a CPU.");
  }
  if (machine.kind == MachineKind::Gpu && machine.warp_size != kWarp) {
    throw CompileError(
        {},
        fmt::format("the {} has warps of {} threads, and every GPU instruction that "
                    "Smalti knows is for warps of {}",
                    machine.name, machine.warp_size, kWarp),
        "It gets hints only. Correct its warp_size, or compile for another machine.");
  }
  return {machine.kind == MachineKind::Cpu ? Backend::Cpu : Backend::Cuda, machine};
}

Target Target::on(Device device) {
  if (device.kind == DeviceKind::Cpu) return {Backend::Cpu, host_machine()};
  const std::string& architecture = cuda_device_architecture(device.ordinal);
  if (has_back_end(architecture)) return {Backend::Cuda, gpu_machine(architecture)};
  throw CompileError(
      {}, device.name() + " is an " + architecture + " GPU, and Smalti needs sm_75 or later",
      "Move the tensors to the CPU, or to a later GPU.");
}

bool Target::needs_twin(Device device) const {
  if (device.kind == DeviceKind::Cpu) return automatic && backend == Backend::Cuda;
  return follows_gpu && device.ordinal < cuda_device_count() &&
         cuda_device_architecture(device.ordinal) != machine.architecture;
}

bool gpus_differ() {
  for (int device = 1; device < cuda_device_count(); ++device) {
    if (cuda_device_architecture(device) != cuda_device_architecture(0)) return true;
  }
  return false;
}

std::string Target::name() const {
  if (backend == Backend::Reference) return "reference";
  if (backend == Backend::Cpu) return "cpu";
  if (backend == Backend::Mesh) {
    std::string lower = machine.name;
    for (char& letter : lower)
      letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    return "mesh:" + lower;
  }
  return (backend == Backend::Cuda ? "cuda:" : "emulator:") + machine.architecture;
}

Function planned_for(const Function& canonical, const Target& target,
                     const CompileOptions& options) {
  const bool is_gpu = target.backend == Backend::Cuda || target.backend == Backend::Emulator;
  Function function = is_gpu ? canonical : expand_sparse_products(drop_gpu_hints(canonical));
  if (target.backend == Backend::Reference || target.backend == Backend::Mesh) return function;
  const auto carry_out = [&](const Function& each) {
    return plan::carry_out_plans(each, target.machine, options);
  };
  return run_passes(std::move(function), {{"carry_out_plans", carry_out}});
}

Built run_backend(const Function& function, const Target& target, const CompileOptions& asked) {
  const Machine& machine = target.machine;
  CompileOptions options = asked;
  options.line_info |= environment("SMALTI_LINE_INFO", "0") != "0";
  if (target.backend == Backend::Reference)
    return {with_schedule(function, interpret::compile(function))};
  if (target.backend == Backend::Mesh)
    return {with_schedule(function, mesh::compile(function, machine, options.fast_math))};
  const auto lower = target.backend == Backend::Cpu ? cpu::lower : cuda::lower;
  Function lowered = lower(function, machine, options);
  std::unique_ptr<Executable> executable =
      target.backend == Backend::Cpu ? cpu::compile(lowered, machine, options)
      : target.backend == Backend::Emulator
          ? emulate::compile(lowered, machine, expand_sparse_products(function))
          : load_cuda(lowered, cuda::print_source(lowered, machine, options), machine.architecture);
  return {with_schedule(function, std::move(executable)), std::move(lowered)};
}

}  // namespace smalti
