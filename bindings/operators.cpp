// The operator library.
#include "ops/operators.h"

#include <cstring>

#include "bindings.h"
#include "ops/calls.h"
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

struct HeldWeight {
  ops::RepackedWeight weight;
  std::vector<nb::object> tensors;
};

/// `to_device` gives a NumPy array's contents on the device of `x`.
HeldWeight repack(const ops::Operators& operators, const quant::Weight& weight, nb::handle x,
                  const std::optional<std::string>& rounded, bool has_experts,
                  nb::handle to_device) {
  HeldWeight held;
  const auto upload = [&](const void* data, const Shape& shape, DataType type) {
    const nb::gil_scoped_acquire acquire;
    const int64_t bytes = product(shape) * type.bytes();
    const nb::object array = allocate_tensor(nb::none(), {bytes}, nb::str("uint8"), {});
    TensorView view;
    read_tensor(array, view);
    std::memcpy(view.data, data, bytes);
    read_tensor(held.tensors.emplace_back(to_device(array)), view);
    view.type = type;
    return ops::reshaped(view, shape);
  };
  OperatorCall call("quant_matmul");
  const TensorView view = call.read("x", x);
  const auto operand = rounded ? std::optional(type_named(*rounded)) : std::nullopt;
  {
    const nb::gil_scoped_release release;
    held.weight = operators.repack(weight, view, operand, has_experts, upload);
  }
  return held;
}

/// `tiles` are the fields of QuantTiles, for measuring others than those that would be chosen.
nb::object quant_matmul(ops::Operators& operators, nb::handle x, const HeldWeight& held,
                        nb::handle counts, const Shape& tiles) {
  OperatorCall call("quant_matmul");
  const TensorView view = call.read("x", x);
  const TensorView rows = counts.is_none() ? TensorView{} : call.read("counts", counts);
  std::optional<ops::QuantTiles> given;
  if (!tiles.empty()) {
    given = {tiles.at(0), tiles.at(1), tiles.at(2), tiles.at(3),
             tiles.at(4), tiles.at(5), tiles.at(6), tiles.at(7) != 0};
  }
  return call.run([&](const ops::Context& context) {
    operators.quant_matmul(context, view, held.weight, counts.is_none() ? nullptr : &rows, given);
  });
}

}  // namespace

void bind_operators(nb::module_& module) {
  using ops::Context;
  using ops::Operators;
  const auto tensor = nb::arg().none();  // None gets the same message as any other non-tensor.
  const nb::class_<HeldWeight> repacked(module, "RepackedWeight");
  nb::class_<Operators>(module, "Operators")
      .def("sources", &Operators::sources)
      .def("repack", repack, nb::arg(), tensor, tensor, nb::arg(), nb::arg())
      .def("quant_matmul", quant_matmul, tensor, nb::arg(), tensor, nb::arg("tiles") = Shape{})
      .def(nb::init<Target, bool, bool>(), nb::arg(), nb::arg("fast_math") = false,
           nb::arg("mix") = true)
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
