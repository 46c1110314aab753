// The parts of the module smalti._core. python/smalti/_core.pyi describes it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <initializer_list>
#include <string>
#include <string_view>

#include "ir/error.h"
#include "ir/expr.h"

namespace smalti {
struct CompiledFunction;
}

namespace smalti::python {

namespace nb = nanobind;

// Python holds these by value.
struct BufferHandle {
  Buffer buffer;
};
struct LocationHandle {
  SourceLocation location;
};

void bind_expressions(nb::module_& module);
void bind_layouts(nb::module_& module);
void bind_plans(nb::module_& module);
void bind_builder(nb::module_& module);
void bind_kernels(nb::module_& module);
void bind_pytorch(nb::module_& module);
void bind_quant(nb::module_& module);
void bind_operators(nb::module_& module);
void bind_block_products(nb::module_& module);
void bind_cpu_graphs(nb::module_& module);
void bind_launch_lists(nb::module_& module);
void bind_calibration(nb::module_& module);
void bind_carver(nb::module_& module);
void bind_mesh(nb::module_& module);
void bind_listings(nb::module_& module);
void bind_checks(nb::module_& module);
void bind_files(nb::module_& module);

/// Calls a function as a smalti.Kernel would.
nb::object call_once(CompiledFunction compiled, const nb::tuple& values);
/// What a smalti.Kernel calls.
const CompiledFunction& compiled_of(nb::handle kernel);

/// Sets the Python exception for one of Smalti's errors. Rethrows any other.
void set_python_error(const std::exception_ptr& error);
DataType type_named(const std::string& name);

/// The enumerator that stands where `name` does in `names`.
template <typename Enum>
Enum enumerator(std::string_view name, std::initializer_list<std::string_view> names) {
  int position = 0;
  for (const std::string_view each : names) {
    if (each == name) return static_cast<Enum>(position);
    ++position;
  }
  internal_error("nothing is named " + std::string(name));
}

}  // namespace smalti::python
