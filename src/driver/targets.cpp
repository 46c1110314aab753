#include "driver/targets.h"

#include <cctype>

#include "arch/mesh.h"
#include "cpu/compile.h"
#include "cuda/lower.h"
#include "cuda/source.h"
#include "emulate/emulator.h"
#include "interpret/interpreter.h"
#include "mesh/planner.h"
#include "runtime/cuda_driver.h"
#include "runtime/cuda_executable.h"
#include "runtime/system.h"

namespace smalti {
namespace {

/// The architecture of the first GPU, if there is one.
std::optional<std::string> present_gpu() {
  return cuda_device_count() > 0 ? std::optional(cuda_device_architecture(0)) : std::nullopt;
}

std::string overriding_target() { return environment("SMALTI_TARGET"); }

}  // namespace

Target Target::parse(std::string name) {
  if (const std::string chosen = overriding_target(); !chosen.empty()) name = chosen;
  if (name == "auto") {
    const auto gpu = present_gpu();
    return gpu ? Target{Backend::Cuda, gpu_machine(*gpu), true}
               : Target{Backend::Cpu, host_machine(), true};
  }
  if (name == "reference") return {};
  if (name == "cpu") return {Backend::Cpu, host_machine()};
  if (name == "emulator") return {Backend::Emulator, gpu_machine("sm_90a")};
  if (name == "cuda") {
    const auto gpu = present_gpu();
    if (gpu) return {Backend::Cuda, gpu_machine(*gpu)};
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
                       "It gets hints only. Compile for an NVIDIA GPU from sm_80 on, or a CPU.");
  }
  return {machine.kind == MachineKind::Cpu ? Backend::Cpu : Backend::Cuda, machine};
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

std::unique_ptr<Executable> run_backend(const Function& function, const Target& target,
                                        const CompileOptions& asked) {
  CompileOptions options = asked;
  options.line_info |= environment("SMALTI_LINE_INFO", "0") != "0";
  if (target.backend == Backend::Reference) return interpret::compile(function);
  if (target.backend == Backend::Cpu) return cpu::compile(function, target.machine, options);
  if (target.backend == Backend::Mesh)
    return mesh::compile(function, target.machine, options.fast_math);
  const Function lowered = cuda::lower(function, target.machine, options);
  if (target.backend == Backend::Emulator)
    return emulate::compile(lowered, target.machine, function);
  return load_cuda(lowered, cuda::print_source(lowered, target.machine, options),
                   target.machine.architecture);
}

}  // namespace smalti
