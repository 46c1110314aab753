#include "export/export.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>

#include "cpu/compile.h"
#include "cpu/print/print_source.h"
#include "cuda/lower.h"
#include "cuda/print/source.h"
#include "export/call_values.h"
#include "export/interface.h"
#include "ir/names.h"
#include "ir/printer.h"
#include "ir/walk.h"
#include "runtime/cuda_executable.h"
#include "runtime/files.h"
#include "runtime/gpu_launch.h"

namespace smalti::exported {
namespace {

/// What differs between the devices.
struct DevicePart {
  std::vector<cpu::NativeFile> files;
  std::string header;                ///< In export/standalone.
  std::vector<std::string> runtime;  ///< The files of the runtime that it needs.
  std::string tables;                ///< Definitions, in the namespace `standalone`.
  std::string arguments;             ///< Of the header's `run`.
};

DevicePart for_cpu(const CanonicalFunction& canonical, const Machine& machine,
                   const CompileOptions& options) {
  Function lowered = cpu::lower(canonical.function, machine, options);
  // The library's own function may have any name.
  for (Kernel& kernel : lowered.kernels) kernel.name = "smalti_" + kernel.name;
  const cpu::Source source = cpu::print_source(lowered, {machine, options});
  const CallValues values(canonical, canonical.function.scalars());
  std::string tables = values.description();
  std::vector<std::string> features, kernels, assertions;
  for (const std::string& feature : machine.features)
    features.push_back(to_string_literal(feature));
  for (size_t number = 0; number < lowered.kernels.size(); ++number) {
    tables += fmt::format(
        "extern \"C\" void smalti_grid_{0}(const uint64_t*, int64_t*);\nextern \"C\" Run "
        "smalti_run_{0};\n",
        number);
    kernels.push_back(fmt::format("{{smalti_grid_{0}, smalti_run_{0}}}", number));
  }
  for (const Stmt& stmt : source.assertions) {
    assertions.push_back(to_string_literal(
        format_diagnostic(stmt.location(), "assertion failed: " + stmt.as<Assert>()->message)));
  }
  tables += fmt::format(
      "const CpuCode kCode{{.features{{{}}}, .kernels{{{}}}, .scratch_bytes = {}, "
      ".assertions{{{}}}}};\n",
      fmt::join(features, ", "), fmt::join(kernels, ", "), source.scratch_bytes,
      fmt::join(assertions, ", "));
  return {{{"kernels.cpp", source.text, source.flags}, values.source(machine.architecture)},
          "cpu.h",
          {"runtime/thread_pool.cpp"},
          tables,
          "kProgram, kCode, call"};
}

std::string initialiser(const CudaCode& code) {
  const auto bytes = [](const std::string& text) {
    return fmt::format("std::string({}, {})", to_string_literal(text), text.size());
  };
  std::vector<std::string> kernels;
  for (const CudaKernel& kernel : code.kernels) {
    std::vector<std::string> maps;
    for (const MapFormat& map : kernel.maps) {
      maps.push_back(fmt::format("{{{}, {}, {}, {{{}}}, {}, {}}}", bytes(map.tensor),
                                 map.element_type, map.element_bytes, fmt::join(map.box, ", "),
                                 map.swizzle_bytes, map.is_stored));
    }
    kernels.push_back(fmt::format("{{{}, {}, {}, {}, {}, {{{}}}, {}}}", bytes(kernel.name),
                                  kernel.threads, kernel.shared_bytes, kernel.cluster,
                                  kernel.starts_early, fmt::join(maps, ", "),
                                  kernel.is_cooperative));
  }
  return fmt::format("CudaCode{{{}, {}, {}, {}, {{{}}}}}", bytes(code.name),
                     bytes(code.architecture), bytes(code.cubin), bytes(code.ptx),
                     fmt::join(kernels, ", "));
}

/// Adds the numbers that the library reads for one launch, and gives its CudaArguments.
std::string describe_launch(const Function& lowered, const Kernel& kernel, const Expr& processors,
                            CallValues& values) {
  const Launch& launch = kernel.launch;
  const GpuLaunch plan(lowered, kernel);
  const auto of_call = [&](const Expr& expr) {
    if (contains(expr, [](const Expr& node) { return node->buffer != nullptr; })) {
      throw CompileError(kernel.location,
                         "a launch that depends on a tensor's address cannot be exported",
                         "Test the address inside T.Kernel.");
    }
    return launch.processors.defined() ? substitute(expr, {{launch.processors, processors}}) : expr;
  };
  Expr runs = of_call(kernel.condition);
  for (const Expr& extent : kernel.grid) runs = runs && of_call(extent) > 0;
  for (size_t axis = 0; axis < kernel.grid.size(); ++axis) {
    const Expr extent = select(runs, of_call(kernel.grid[axis]), 0);
    values.require(extent <= kGridLimits[axis],
                   fmt::format("these arguments need more than {} blocks along {}",
                               kGridLimits[axis], "xyz"[axis]));
    values.add(extent);
  }
  std::vector<size_t> tensors, mapped, scalars;
  for (const Buffer& tensor : launch.tensors) tensors.push_back(plan.tensor_index(tensor));
  for (const auto& [tensor, bytes] : launch.alignments) values.align(tensor, bytes);
  for (const TensorMap& map : launch.tensor_maps) {
    mapped.push_back(plan.tensor_index(map.tensor));
    values.align(map.tensor, 16);
    for (size_t axis = 0; axis < map.sizes.size(); ++axis) {
      values.add(map.sizes[axis]);
      if (axis > 0) values.add(select(eq(map.sizes[axis], 1), 16, map.stride_bytes[axis - 1]));
    }
  }
  for (const Expr& scalar : launch.scalars)
    scalars.push_back(plan.scalar_index(scalar).value_or(lowered.scalars().size()));
  return fmt::format("{{{{{}}}, {{{}}}, {{{}}}}}", fmt::join(tensors, ", "),
                     fmt::join(mapped, ", "), fmt::join(scalars, ", "));
}

DevicePart for_cuda(const CanonicalFunction& canonical, const Machine& machine,
                    const CompileOptions& options) {
  const Function lowered = cuda::lower(canonical.function, machine, options);
  const CudaBinary binary =
      compile_kernels(lowered, cuda::print_source(lowered, machine, options), machine.architecture);
  std::vector<Expr> scalars = lowered.scalars();
  const Expr processors = scalars.emplace_back(variable("processors"));
  CallValues values(canonical, scalars);
  std::vector<std::string> launches;
  for (const Kernel& kernel : lowered.kernels)
    launches.push_back(describe_launch(lowered, kernel, processors, values));
  return {
      {values.source(host_machine().architecture)},
      "cuda.h",
      {"runtime/cuda_driver.cpp", "runtime/cuda_module.cpp"},
      fmt::format(
          "{}const CudaModule kModule({});\nconst std::vector<CudaArguments> kLaunches{{{}}};\n",
          values.description(), initialiser(cuda_code(lowered, binary, machine.architecture)),
          fmt::join(launches, ", ")),
      "kProgram, kModule, kLaunches, call, stream"};
}

std::vector<cpu::NativeFile> files_of(const DevicePart& device, const Interface& interface) {
  const std::vector<std::string> flags{"-std=c++20", "-O1", "-w", "-ffunction-sections"};
  std::vector<cpu::NativeFile> files{
#include "embedded/standalone.inc"
  };
  for (cpu::NativeFile& file : files) {
    if (std::ranges::count(device.runtime, file.path) > 0) file.flags = flags;
  }
  files.insert(files.end(), device.files.begin(), device.files.end());
  const std::string entry =
      fmt::format("#include \"export/standalone/{}\"\nnamespace smalti::standalone {{\n{}}}\n{}",
                  device.header, device.tables,
                  interface.definitions(fmt::format(
                      "using namespace smalti::standalone;\n    smalti::standalone::run({});",
                      device.arguments)));
  files.push_back({"entry.cpp", entry, flags});
  return files;
}

}  // namespace
}  // namespace smalti::exported

namespace smalti {

std::filesystem::path export_library(const Function& function, const Target& target,
                                     const CompileOptions& options,
                                     const std::filesystem::path& library, bool overwrite) {
  if (target.backend != Backend::Cpu && target.backend != Backend::Cuda) {
    throw Error("only a kernel for \"cpu\" or \"cuda\" can be exported, and this is for " +
                target.name());
  }
  if (library.extension() != ".so")
    throw ArgumentError("a library's path ends in .so, as in out/libgemm.so, and this is " +
                        library.string());
  std::string name = library.stem();
  if (name.starts_with("lib")) name.erase(0, 3);
  exported::check_name(name);

  const CanonicalFunction canonical = planned_form(function, target, options);
  if (!canonical.function.schedule.empty()) {
    throw CompileError(function.location,
                       "a function with T.sync_grid in a loop of the host's cannot be exported",
                       "Give the loop a small constant length, or move it to the caller.");
  }
  const exported::Interface interface(name, canonical, target);
  const auto device = target.backend == Backend::Cpu ? exported::for_cpu : exported::for_cuda;
  const auto files = exported::files_of(device(canonical, target.machine, options), interface);
  std::filesystem::path header = library.parent_path() / (name + ".h");
  Drafts drafts;
  drafts.add_generated(header, interface.header(), overwrite);
  drafts.add(library, cpu::link_library(files, library.filename(), {name, name + "_error"},
                                        function.location));
  drafts.commit();
  return header;
}

}  // namespace smalti
