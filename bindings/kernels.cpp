// Targets, compiling, and the calling of a compiled function.
#include <nanobind/stl/filesystem.h>

#include <algorithm>
#include <array>
#include <memory>

#include "bindings.h"
#include "driver/compile.h"
#include "known_tensors.h"
#include "pytorch.h"
#include "tensors.h"
#include "tessellate/cover.h"

namespace smalti::python {
namespace {

/// If set, it is given each output of this thread's calls before they run. The setter keeps it
/// alive.
thread_local PyObject* output_hook = nullptr;

/// The base of smalti.Kernel. A call never enters Python but to allocate.
class Launcher {
 public:
  Launcher(const Function& function, const Target& target, const CompileOptions& options,
           const std::vector<int>& outputs)
      : Launcher(compile_without_gil(function, target, options, outputs), target) {}

  Launcher(CompiledFunction compiled, Target target)
      : compiled_(std::move(compiled)),
        target_(std::move(target)),
        takes_tensors_(std::ranges::any_of(signature().inputs(), &Signature::Input::is_tensor)) {
    for (int position = 0; position < std::ssize(signature().inputs()); ++position) {
      const Signature::Input& input = signature().inputs()[position];
      if (input.is_tensor && signature().writes(input.slot)) written_.push_back(position);
    }
  }

  const CompiledFunction& compiled() const { return compiled_; }
  const Signature& signature() const { return compiled_.signature; }
  const Executable& executable() const { return *compiled_.executable; }

  /// Hands what PyTorch has to see to smalti.Kernel, which then comes back to `launch`.
  nb::object call(nb::handle self, const nb::tuple& values) const {
    if (values.size() != signature().inputs().size()) refuse_count(values.size());
    std::unique_ptr<CallState> state = take_state();
    state->is_steady = takes_tensors_ && state->steady.match(values);
    const bool is_known = state->is_steady || (takes_tensors_ && known_.match(values));
    if (is_known || !((!takes_tensors_ && is_tracing()) || is_recorded(values))) {
      try {
        nb::object result = launch(self, values, *state, !is_known);
        if (!is_known) known_.learn(values);
        state->steady.count(values, state->is_like_last);
        spare_ = std::move(state);
        return result;
      } catch (const ArgumentError&) {
        if (!lacks_memory(values)) throw;
      }
    } else {
      spare_ = std::move(state);
    }
    return self.attr("_call_in_pytorch")(values);
  }

  nb::object launch(nb::handle self, const nb::tuple& values) const {
    if (values.size() != signature().inputs().size()) refuse_count(values.size());
    std::unique_ptr<CallState> state = take_state();
    state->is_steady = false;
    nb::object result = launch(self, values, *state, true);
    spare_ = std::move(state);
    return result;
  }

 private:
  /// What a call works with. It is dropped if the call fails, and otherwise serves the next.
  struct CallState {
    explicit CallState(const Signature& signature) : arguments(signature) {}

    Arguments arguments;
    SteadyTensors steady;
    bool is_steady = false;
    bool is_like_last = false;
    std::vector<std::pair<Shape, DataType>> forms;  ///< Of each tensor to allocate.
    std::vector<nb::object> allocated;
  };

  std::unique_ptr<CallState> take_state() const {
    return spare_ ? std::move(spare_) : std::make_unique<CallState>(signature());
  }

  nb::object launch(nb::handle self, const nb::tuple& values, CallState& state,
                    bool may_be_negated) const {
    const std::vector<Signature::Input>& inputs = signature().inputs();
    Arguments& arguments = state.arguments;
    std::vector<nb::object>& allocated = state.allocated;
    std::vector<nb::object> held;
    nb::handle like = nb::none();
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Signature::Input& input = inputs[i];
      const nb::handle value = values[i];
      if (input.is_tensor && value.is_none()) {
        arguments.omit(input.slot);
        continue;
      }
      bool is_steady = false;
      try {
        if (!input.is_tensor) {
          arguments.set_scalar(input.slot, read_scalar(value, input.type));
        } else {
          TensorView& view = arguments.tensor(input.slot);
          is_steady = state.is_steady && state.steady.read(i, value, view);
          if (nb::object owner =
                  is_steady ? nb::object() : read_tensor(value, view, may_be_negated))
            held.push_back(std::move(owner));
        }
      } catch (const ArgumentError& error) {
        arguments.refuse(input.name, error.what());
      }
      if (!input.is_tensor || !like.is_none()) continue;
      like = value;
      if (is_steady) continue;  // The calls before had the same device, and ran here.
      if (const Device device = arguments.tensor(input.slot).device; target_.needs_twin(device)) {
        const int ordinal = device.kind == DeviceKind::Cpu ? -1 : device.ordinal;
        state.is_like_last = false;
        return self.attr("_twin")(ordinal).attr("_launch_directly")(values);
      }
    }
    state.is_like_last = arguments.check_again();
    if (!state.is_like_last) plan_allocations(state);
    allocate(state, like);
    bump_versions(values, written_);
    if (signature().device() == DeviceKind::Cuda) {
      if (like.is_none() && !allocated.empty()) like = allocated.front();
      Queue queue(like, arguments.device());
      for (size_t i = 0; i < inputs.size(); ++i) {
        if (inputs[i].is_tensor && !values[i].is_none()) queue.add(values[i]);
      }
      for (const nb::object& tensor : allocated) queue.add(tensor);
      arguments.call().stream = queue.stream();
      compiled_.executable_for(arguments).run(arguments.call());
      queue.finish();
    } else {
      std::optional<nb::gil_scoped_release> release;
      if (!arguments.same_views().empty() || !executable().is_brief(arguments.call()))
        release.emplace();
      compiled_.executable_for(arguments).run(arguments.call());
    }
    nb::object result = results(allocated);
    allocated.clear();
    return result;
  }

  static CompiledFunction compile_without_gil(const Function& function, const Target& target,
                                              const CompileOptions& options,
                                              const std::vector<int>& outputs) {
    const nb::gil_scoped_release release;
    return compile(function, target, options, outputs);
  }

  static Scalar read_scalar(nb::handle value, DataType type) {
    if (type.is_float()) {
      const double number = PyFloat_AsDouble(value.ptr());
      if (PyErr_Occurred() == nullptr) return Scalar::from_double(type, number);
    } else if (const nb::object integer = nb::steal(PyNumber_Index(value.ptr()))) {
      const uint64_t bits = type.is_signed()
                                ? static_cast<uint64_t>(PyLong_AsLongLong(integer.ptr()))
                                : PyLong_AsUnsignedLongLong(integer.ptr());
      const Scalar scalar = Scalar::from_bits(type, bits);
      if (PyErr_Occurred() == nullptr && scalar.bits == bits && (!type.is_bool() || bits <= 1)) {
        return scalar;
      }
    } else if (type.is_bool()) {
      PyErr_Clear();
      if (nb::isinstance(value, nb::module_::import_("numpy").attr("bool_"))) {
        return Scalar::from_int(type, PyObject_IsTrue(value.ptr()));
      }
    }
    PyErr_Clear();
    const bool is_number = PyLong_Check(value.ptr()) || PyFloat_Check(value.ptr());
    throw ArgumentError(
        std::string("is ") +
        (is_number ? nb::repr(value) : nb::str("a {}").format(nb::inst_name(value))).c_str() +
        ", and the kernel takes a scalar that fits " + type.name());
  }

  [[noreturn]] void refuse_count(size_t given) const {
    std::string names;
    for (const Signature::Input& input : signature().inputs()) {
      names += (names.empty() ? "" : ", ") + input.name;
    }
    throw ArgumentError(signature().name() + " takes " +
                        std::to_string(signature().inputs().size()) + " arguments (" + names +
                        "), and was given " + std::to_string(given));
  }

  void plan_allocations(CallState& state) const {
    state.forms.clear();
    for (const int slot : signature().allocated()) {
      Shape shape = state.arguments.shape_of(slot);
      DataType type = signature().tensor(slot)->type;
      // A workspace is never seen, and not every framework has types of 64 bits.
      if (state.forms.size() >= signature().output_count() && type.bits == 64) {
        shape = {product(shape), 2};
        type = kInt32;
      }
      state.forms.emplace_back(std::move(shape), type);
    }
  }

  void allocate(CallState& state, nb::handle like) const {
    Arguments& arguments = state.arguments;
    std::vector<nb::object>& tensors = state.allocated;
    for (const auto& [shape, type] : state.forms) {
      const int slot = signature().allocated()[tensors.size()];
      TensorView& view = arguments.tensor(slot);
      tensors.push_back(allocate_tensor(like, shape, type, arguments.device(), view));
      arguments.call().tensors[slot] = view.data;
      if (output_hook != nullptr && tensors.size() <= signature().output_count())
        nb::handle{output_hook}(tensors.back());
    }
  }

  nb::object results(const std::vector<nb::object>& allocated) const {
    const size_t count = signature().output_count();
    if (count <= 1) return count == 0 ? nb::none() : allocated.front();
    nb::list outputs;
    for (size_t i = 0; i < count; ++i) outputs.append(allocated[i]);
    return nb::tuple(outputs);
  }

  CompiledFunction compiled_;
  Target target_;
  bool takes_tensors_;
  std::vector<int> written_;  ///< Positions among the inputs.
  // The GIL guards these.
  mutable KnownTensors known_;
  mutable std::unique_ptr<CallState> spare_;  ///< A finished call's.
};

PyObject* call_launcher(PyObject* self, PyObject* positional, PyObject* keywords) {
  try {
    try {
      const nb::handle kernel(self);
      auto values = nb::borrow<nb::tuple>(positional);
      if (keywords != nullptr && PyDict_Size(keywords) > 0) {
        values = nb::cast<nb::tuple>(kernel.attr("_in_order")(values, nb::handle(keywords)));
      }
      if (!nb::inst_ready(kernel)) throw Error("the kernel was not compiled");
      return nb::inst_ptr<Launcher>(kernel)->call(kernel, values).release().ptr();
    } catch (const Error&) {
      set_python_error(std::current_exception());
    }
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

/// The fields of each Cover of _explanation.py.
nb::list covers_of(const Launcher& kernel) {
  nb::list covers;
  for (const Note& note : kernel.executable().notes()) {
    if (!note.cover) continue;
    const tessellate::Cover& cover = *note.cover;
    nb::list patches;
    for (const tessellate::Patch& patch : cover.patches) {
      nb::list pieces;
      for (const auto& [match, origin, extents] : patch.pieces)
        pieces.append(nb::make_tuple(match.instruction->name, origin, extents, match.shape));
      patches.append(nb::make_tuple(patch.origin, patch.block, patch.counts, pieces));
    }
    const nb::dict loads;
    for (const auto& [unit, cycles] : cover.loads.units())
      loads[unit.c_str()] = cycles / cover.cycles;
    const nb::dict candidates;
    for (const auto& [name, cycles] : cover.candidates) candidates[name.c_str()] = cycles;
    const SourceLocation& at = note.location;
    covers.append(nb::make_tuple(at ? at->file : "", at ? at->line : 0, cover.name, cover.task.axes,
                                 cover.task.extents, patches, loads, candidates));
  }
  return covers;
}

void bind_targets(nb::module_& module) {
  nb::class_<Machine>(module, "Machine")
      .def_static("load", [](const std::filesystem::path& path) { return Machine::load(path); })
      .def_ro("name", &Machine::name)
      .def_ro("architecture", &Machine::architecture)
      .def_ro("cores", &Machine::cores)
      .def_ro("shared_bytes_per_block", &Machine::shared_bytes_per_block);

  module.def("gpus_differ", gpus_differ);
  nb::class_<Target>(module, "Target")
      .def_static("parse", &Target::parse)
      .def_static("of", &Target::of)
      .def_static("host", [] { return Target::on({}); })
      .def_static("of_gpu",
                  [](int ordinal) {
                    return Target::on({DeviceKind::Cuda, ordinal});
                  })
      .def_prop_ro("name", &Target::name)
      .def_ro("machine", &Target::machine)
      .def_ro("automatic", &Target::automatic)
      .def_prop_ro("on_gpu", [](const Target& self) { return self.device() == DeviceKind::Cuda; });

  nb::class_<CompileOptions>(module, "Options")
      .def(nb::init<>())
      .def("__copy__", [](const CompileOptions& self) { return self; })
      .def_rw("fast_math", &CompileOptions::fast_math)
      .def_rw("approximate_functions", &CompileOptions::approximate_functions)
      .def_rw("mix", &CompileOptions::mix)
      .def_rw("tensor_maps", &CompileOptions::tensor_maps)
      .def_rw("warp_specialisation", &CompileOptions::warp_specialisation)
      .def_rw("warpgroup_matrices", &CompileOptions::warpgroup_matrices)
      .def_rw("automatic_barriers", &CompileOptions::automatic_barriers)
      .def_rw("line_info", &CompileOptions::line_info);
}

}  // namespace

nb::object call_once(CompiledFunction compiled, const nb::tuple& values) {
  return Launcher(std::move(compiled), {}).launch({}, values);
}

const CompiledFunction& compiled_of(nb::handle kernel) {
  return nb::cast<const Launcher&>(kernel).compiled();
}

void bind_kernels(nb::module_& module) {
  module.def(
      "set_output_hook",
      [](nb::handle hook) { output_hook = hook.is_none() ? nullptr : hook.ptr(); },
      nb::arg().none());
  bind_targets(module);
  module.def("follows_addresses", [](const Function& function) {
    return std::ranges::any_of(function.workspaces,
                               [](const Buffer& tensor) { return !tensor->strides.empty(); });
  });
  static const std::array<PyType_Slot, 2> slots{
      {{Py_tp_call, reinterpret_cast<void*>(call_launcher)}, {0, nullptr}}};
  nb::class_<Launcher>(module, "Launcher", nb::type_slots(slots.data()))
      .def(nb::init<const Function&, const Target&, const CompileOptions&,
                    const std::vector<int>&>())
      .def("_launch_directly",
           [](nb::pointer_and_handle<Launcher> self, const nb::tuple& values) {
             return self.p->launch(self.h, values);
           })
      .def("_source", [](const Launcher& self) { return self.executable().source(); })
      .def("_writes",
           [](const Launcher& self, size_t position) {
             const Signature::Input& input = self.signature().inputs().at(position);
             return input.is_tensor && self.signature().writes(input.slot);
           })
      .def("_plans", [](const Launcher& self) { return self.compiled().plans; })
      .def("_covers", covers_of)
      .def("_notes", [](const Launcher& self) {
        nb::list notes;
        for (const Note& note : self.executable().notes()) {
          const SourceLocation& at = note.location;
          notes.append(
              nb::make_tuple(at ? at->file : "", at ? at->line : 0, note.text, note.warning));
        }
        return notes;
      });
}

}  // namespace smalti::python
