// The operator library.
#include "ops/operators.h"

#include "bindings.h"
#include "tensors.h"

namespace smalti::python {
namespace {

/// One call: its tensors, and what must stay alive until it returns.
class OperatorCall {
 public:
  explicit OperatorCall(const char* name) : name_(name) {}

  TensorView read(const char* argument, nb::handle tensor) {
    TensorView view;
    try {
      held_.push_back(read_tensor(tensor, view));
    } catch (const ArgumentError& error) {
      throw ArgumentError(std::string(name_) + ": argument " + argument + " " + error.what());
    }
    if (!like_.is_valid()) {
      like_ = tensor;
      device_ = view.device;
    }
    return view;
  }

  /// Gives the operator's result, in the framework of the first tensor.
  template <typename Operator>
  nb::object run(const Operator& call) {
    const auto allocate = [this](const Shape& shape, DataType type) {
      const nb::gil_scoped_acquire acquire;
      held_.push_back(allocate_tensor(like_, shape, nb::cast(type.name()), device_));
      TensorView view;
      read_tensor(held_.back(), view);
      return view;
    };
    const ops::Context context{
        allocate, device_.kind == DeviceKind::Cuda ? current_stream(like_, device_) : nullptr};
    {
      const nb::gil_scoped_release release;
      call(context);
    }
    return held_.back();
  }

 private:
  const char* name_;
  nb::handle like_;
  Device device_;
  std::vector<nb::object> held_;
};

}  // namespace

void bind_operators(nb::module_& module) {
  using ops::Context;
  using ops::Operators;
  const auto tensor = nb::arg().none();  // None gets the same message as any other non-tensor.
  nb::class_<Operators>(module, "Operators")
      .def(nb::init<Target>())
      .def_prop_ro("kernel_count", &Operators::kernel_count)
      .def(
          "matmul",
          [](Operators& self, nb::handle a, nb::handle b) {
            OperatorCall call("matmul");
            const std::array views{call.read("a", a), call.read("b", b)};
            return call.run(
                [&](const Context& context) { self.matmul(context, views[0], views[1]); });
          },
          tensor, tensor)
      .def(
          "attention",
          [](Operators& self, nb::handle q, nb::handle k, nb::handle v, bool causal) {
            OperatorCall call("attention");
            const std::array views{call.read("q", q), call.read("k", k), call.read("v", v)};
            return call.run([&](const Context& context) {
              self.attention(context, views[0], views[1], views[2], causal);
            });
          },
          tensor, tensor, tensor, nb::arg())
      .def(
          "softmax",
          [](Operators& self, nb::handle x) {
            OperatorCall call("softmax");
            const TensorView view = call.read("x", x);
            return call.run([&](const Context& context) { self.softmax(context, view); });
          },
          tensor)
      .def(
          "rms_norm",
          [](Operators& self, nb::handle x, nb::handle weight, double epsilon) {
            OperatorCall call("rms_norm");
            const std::array views{call.read("x", x), call.read("weight", weight)};
            return call.run([&](const Context& context) {
              self.rms_norm(context, views[0], views[1], epsilon);
            });
          },
          tensor, tensor, nb::arg());
}

}  // namespace smalti::python
