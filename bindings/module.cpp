// The module, and the passing of errors to Python.
#include "bindings.h"
#include "runtime/disk_cache.h"
#include "runtime/interrupt.h"
#include "runtime/nvrtc.h"

namespace smalti::python {
namespace {

/// Names and source lines are UTF-8, but a native compiler's output need not be.
nb::object text(const std::string& bytes) {
  return nb::steal(PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "replace"));
}

template <typename... Argument>
void raise(const char* class_name, const Argument&... arguments) {
  const nb::object type = nb::module_::import_("smalti._errors").attr(class_name);
  PyErr_SetObject(type.ptr(), type(arguments...).ptr());
}

void raise_located(const char* class_name, const LocatedError& error) {
  const SourceLocation& location = error.location();
  raise(class_name, text(error.what()), text(error.cause()), text(error.way_out()),
        location ? text(location->file) : nb::none(),
        location ? nb::cast(location->line) : nb::none());
}

/// Throws what one of them raises, such as KeyboardInterrupt.
void run_signal_handlers() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

/// Where pip may have put NVIDIA's packages.
std::vector<std::string> python_path() {
  std::vector<std::string> folders;
  for (const nb::handle entry : nb::module_::import_("sys").attr("path")) {
    std::string folder;
    if (nb::try_cast(entry, folder) && !folder.empty()) folders.push_back(std::move(folder));
  }
  return folders;
}

}  // namespace

void set_python_error(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const CheckError& caught) {
    raise_located("CheckError", caught);
  } catch (const LocatedError& caught) {
    raise_located("CompileError", caught);
  } catch (const ArgumentError& caught) {
    raise("ArgumentError", text(caught.what()));
  } catch (const Error& caught) {
    raise("Error", text(caught.what()));
  }
}

}  // namespace smalti::python

NB_MODULE(_core, module) {
  namespace python = smalti::python;
  // Kernels commonly live in globals and caches until the process ends.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(
      [](const std::exception_ptr& error, void*) { python::set_python_error(error); });
  module.attr("version") = SMALTI_VERSION;
  module.def("cache_folder", smalti::cache_folder);
  module.def("cache_limit", smalti::cache_limit);
  module.def("trim_cache", [](int64_t bytes) {
    const smalti::CacheUse use = smalti::trim_cache(bytes);
    return nanobind::make_tuple(use.entries, use.bytes);
  });
  smalti::set_package_folders(python::python_path());
  smalti::set_interrupt_check(python::run_signal_handlers);
  python::bind_expressions(module);
  python::bind_layouts(module);
  python::bind_plans(module);
  python::bind_builder(module);
  python::bind_kernels(module);
  python::bind_pytorch(module);
  python::bind_quant(module);
  python::bind_operators(module);
  python::bind_block_products(module);
  python::bind_launch_lists(module);
  python::bind_cpu_graphs(module);
  python::bind_calibration(module);
  python::bind_mesh(module);
  python::bind_carver(module);
  python::bind_listings(module);
  python::bind_checks(module);
  python::bind_files(module);
}
