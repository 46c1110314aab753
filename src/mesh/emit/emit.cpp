// The project: a host program, the printed kernels, and the routines of metalium/ that they call.
#include "mesh/emit/emit.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "ir/names.h"
#include "mesh/emit/core_sources.h"
#include "mesh/emit/kernel_text.h"
#include "passes/access.h"

namespace smalti::mesh {
namespace {

constexpr const char* kBuildFile = R"(cmake_minimum_required(VERSION 3.22)
project({0} LANGUAGES CXX)

find_package(TT-Metalium REQUIRED)
add_executable(run main.cpp)
target_compile_features(run PRIVATE cxx_std_20)
target_compile_definitions(run PRIVATE SMALTI_KERNELS="${{PROJECT_SOURCE_DIR}}/kernels")
target_link_libraries(run PRIVATE TT::Metalium)
)";

std::string element_of(DataType type) {
  return fmt::format("{{Element::{}, {}}}",
                     type.is_float()    ? "Float"
                     : type.is_signed() ? "Signed"
                                        : "Unsigned",
                     type.bits);
}

std::string tensor_table(const Setting& setting, NameTable& names) {
  Effects effects;
  for (const Kernel& kernel : setting.function.kernels) {
    Effects own = effects_of(kernel.body);
    effects.reads.merge(own.reads);
    effects.writes.merge(own.writes);
  }
  std::string text;
  for (const auto& [tensor, pages] : setting.pages) {
    constexpr std::array kForms{"Matrix", "Flat", "Row", "Row", "Scalar"};
    const Buffer& storage = storage_of(tensor);
    const char* use = std::ranges::count(setting.function.workspaces, storage) > 0 ? "Workspace"
                      : !effects.writes.contains(storage)                          ? "Input"
                      : effects.reads.contains(storage) ? "InputAndOutput"
                                                        : "Output";
    text += fmt::format(
        "          {{\"{}\", Use::{}, {}, {}, Form::{}, {{{}}}, {{{}}}, {{{}}}, {}, {}}},\n",
        names.of(storage), use, element_of(tensor->type), name_of(setting.formats.at(tensor)),
        kForms[static_cast<size_t>(pages.form)], fmt::join(pages.shape, ", "),
        fmt::join(pages.sides, ", "), fmt::join(pages.strides, ", "), pages.count,
        pages.page_bytes(setting.formats.at(tensor)));
  }
  return text;
}

}  // namespace

std::map<std::string, std::string> emit_metalium(const Setting& setting,
                                                 const std::vector<Program>& programs) {
  const Machine& machine = setting.machine;
  if (machine.architecture.empty()) {
    throw CompileError({}, machine.name + " is not a chip that TT-Metalium runs on",
                       "Plan for \"mesh:wormhole\" or \"mesh:blackhole\", or name an architecture "
                       "in the machine file.");
  }
  const std::vector<std::pair<std::string, std::string_view>> routines{
#include "embedded/metalium.inc"
  };
  std::map<std::string, std::string> files;
  for (const auto& [name, text] : routines) {
    const bool is_hosts = name == "host.h" || name == "chip.h" || name == "pages.h";
    files[is_hosts ? name : "kernels/" + name] = text;
  }
  files["CMakeLists.txt"] = fmt::format(kBuildFile, to_identifier(setting.function.name));

  std::string kernels;
  for (size_t number = 0; number < programs.size(); ++number) {
    const Program& program = programs[number];
    if (program.flow->obstacle) throw CompileError(*program.flow->obstacle);
    const CoreSources sources = core_sources(program);
    const std::string name = fmt::format("kernel{}", number);
    for (const auto& [role, text] : sources.kernels)
      files[fmt::format("kernels/{}_{}.cpp", name, kRoleNames[static_cast<size_t>(role)])] = text;
    kernels +=
        fmt::format("          {{\"{}\", {}, {}, {},\n           {{\n{}           }}}},\n", name,
                    program.used[0], program.used[1], program.semaphores, sources.buffer_table);
  }
  std::vector<std::string> scalars;
  for (const Expr& scalar : open_scalars(setting)) {
    scalars.push_back(
        fmt::format("{{{}, {}}}", to_string_literal(scalar->name), scalar.type().is_float()));
  }
  NameTable names;
  const std::string tensors = tensor_table(setting, names);
  std::vector<std::string> tables;
  for (const Table& table : setting.tables) {
    tables.push_back(fmt::format("{{\"{}\", {}, {}}}", names.of(table.tensor),
                                 element_of(table.tensor->type), product(table.shape)));
  }
  // Tenstorrent advises against HiFi4 with float32 registers on Wormhole.
  const bool wormhole = machine.architecture == "wormhole_b0";
  constexpr std::array kFidelities{"LoFi", "HiFi2", "HiFi3", "HiFi4"};
  const int phases = setting.fidelity != 0 ? setting.fidelity
                     : setting.fast_math   ? 2
                     : wormhole            ? 3
                                           : 4;
  files["main.cpp"] =
      fmt::format(R"(// {}, planned by Smalti for {}. host.h says what each field is.
//
//   run FOLDER [NAME=VALUE ...]
//
// reads each input from FOLDER/NAME.bin, dense and row-major, and writes each output there.
#include "host.h"

int main(int argc, char** argv) {{
  using namespace smalti;
  const Plan plan{{
      .architecture = tt::ARCH::{},
      .fidelity = MathFidelity::{},
      .tensors = {{
{}      }},
      .tables = {{{}}},
      .scalars = {{{}}},
      .kernels = {{
{}      }},
  }};
  return run(plan, argc, argv);
}}
)",
                  to_comment(setting.function.name), to_comment(machine.name),
                  wormhole ? "WORMHOLE_B0" : "BLACKHOLE", kFidelities.at(phases - 1), tensors,
                  fmt::join(tables, ", "), fmt::join(scalars, ", "), kernels);
  return files;
}

}  // namespace smalti::mesh
