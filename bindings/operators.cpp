// The operator library.
#include "ops/operators.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include <cstring>

#include "bindings.h"
#include "operator_call.h"
#include "ops/calls.h"
#include "runtime/thread_pool.h"
#include "tensors.h"

namespace smalti::python {
namespace {

struct HeldWeight {
  RepackedWeight weight;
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
    TensorView view;
    const nb::object array = allocate_tensor(nb::none(), {bytes}, kUInt8, {}, view);
    std::memcpy(view.data, data, bytes);
    read_tensor(held.tensors.emplace_back(to_device(array)), view);
    view.type = type;
    return ops::reshaped(view, shape);
  };
  OperatorCall call("quant_matmul");
  const TensorView view = call.read("x", x);
  const bool rounds_blocks = rounded == "int8_blocks";
  const auto operand =
      rounded && !rounds_blocks ? std::optional(type_named(*rounded)) : std::nullopt;
  {
    const nb::gil_scoped_release release;
    held.weight = operators.repack(weight, view, operand, rounds_blocks, has_experts, upload);
  }
  return held;
}

Shape shape_of(const HeldWeight& held) {
  const RepackedWeight& weight = held.weight;
  if (weight.kind.has_experts) return {weight.experts, weight.rows, weight.columns};
  return {weight.rows, weight.columns};
}

/// The shape and type in which a program takes each tensor.
std::vector<std::pair<Shape, std::string>> forms_of(const HeldWeight& held) {
  std::vector<std::pair<Shape, std::string>> forms;
  forms.reserve(held.weight.tensors.size());
  for (const TensorView& each : held.weight.tensors)
    forms.emplace_back(ops::shape_of(each), each.type.name());
  return forms;
}

/// The same weight in copies of its tensors.
HeldWeight with_tensors(const HeldWeight& held, const std::vector<nb::object>& tensors) {
  HeldWeight copy{held.weight, tensors};
  for (size_t i = 0; i < held.tensors.size(); ++i) {
    TensorView view;
    read_tensor(tensors.at(i), view);
    TensorView& own = i < copy.weight.tensors.size() ? copy.weight.tensors[i] : *copy.weight.order;
    if (view.rank != 1 || view.shape[0] != product(ops::shape_of(own)) * own.type.bytes())
      internal_error("a copy of a repacked weight has another size");
    own.data = view.data;
    own.device = view.device;
  }
  return copy;
}

/// The same weight, whose tensors lie in `bytes` at those offsets.
HeldWeight inside(const HeldWeight& held, const nb::object& bytes, const Shape& offsets) {
  HeldWeight copy{held.weight, {bytes}};
  TensorView view;
  read_tensor(bytes, view);
  for (size_t i = 0; i < offsets.size(); ++i) {
    TensorView& own = i < copy.weight.tensors.size() ? copy.weight.tensors[i] : *copy.weight.order;
    if (view.rank != 1 || view.strides[0] != 1 ||
        offsets[i] + product(ops::shape_of(own)) * own.type.bytes() > view.shape[0])
      throw ArgumentError("quant_matmul: the weight's bytes do not match its description");
    own.data = static_cast<char*>(view.data) + offsets[i];
    own.device = view.device;
  }
  return copy;
}

/// For each element of a GPU's unit of codes, row by row: the byte in which it starts, the byte in
/// which it ends, and its first bit.
std::vector<Shape> places_in(const programs::Unit& unit) {
  const int bits = unit.bits;
  const v1::layout::Layout& layout = unit.layout;
  std::vector<Shape> places(product(layout.shape()));
  for (int64_t holder = 0; holder < unit.holders(); ++holder) {
    const auto byte_of = [&](int64_t bit) {
      return ((bit / unit.piece * unit.holders() + holder) * unit.piece + bit % unit.piece) / 8;
    };
    for (int64_t slot = 0; slot < layout.slots(); ++slot) {
      const Shape index = layout.index(holder * (layout.threads() / unit.holders()), slot);
      const int64_t first = slot * bits;
      places[index[0] * layout.shape()[1] + index[1]] = {byte_of(first), byte_of(first + bits - 1),
                                                         first % 8};
    }
  }
  return places;
}

/// `tiles` are the fields of QuantTiles, for measuring others than those that would be chosen.
nb::object quant_matmul(ops::Operators& operators, nb::handle x, const HeldWeight& held,
                        nb::handle counts, const Shape& tiles) {
  OperatorCall call("quant_matmul");
  const TensorView view = call.read("x", x);
  const TensorView rows = counts.is_none() ? TensorView{} : call.read("counts", counts);
  std::optional<ops::QuantTiles> given;
  if (!tiles.empty()) given = carver::quant_tiles_from(tiles);
  return call.run([&](const ops::Context& context) {
    operators.quant_matmul(context, view, held.weight, counts.is_none() ? nullptr : &rows, given);
  });
}

int64_t bits_of(double value) { return std::bit_cast<int64_t>(value); }

using Name = std::optional<std::string>;
using Pair = std::pair<int64_t, int64_t>;

/// With `counts`, it is grouped_matmul.
nb::object matmul(ops::Operators& operators, nb::handle a, nb::handle b, nb::handle bias,
                  const Name& activation, std::optional<double> scale, const Name& result,
                  bool fast_sums, nb::handle a_scale, nb::handle b_scale, nb::handle counts) {
  OperatorCall call(counts.is_none() ? "matmul" : "grouped_matmul");
  const std::array views{call.read("a", a), call.read("b", b)};
  ops::ProductOptions options = call.product_options(bias, activation);
  options.scale = scale;
  if (result) options.result = type_named(*result);
  options.fast_sums = fast_sums;
  options.a_scale = call.read_scale("a_scale", a_scale);
  options.b_scale = call.read_scale("b_scale", b_scale);
  const TensorView* rows = call.read_optional("counts", counts);
  return call.run_or_repeat(
      operators,
      {static_cast<int>(options.activation), scale.has_value(), bits_of(scale.value_or(0)),
       options.result ? ops::code_of(*options.result) : 0, fast_sums},
      [&](const ops::Context& context) {
        rows == nullptr ? operators.matmul(context, views[0], views[1], options)
                        : operators.grouped_matmul(context, views[0], views[1], *rows, options);
      });
}

nb::object gated_matmul(ops::Operators& operators, nb::handle x, nb::handle gate, nb::handle up,
                        const Name& activation) {
  OperatorCall call("gated_matmul");
  const std::array views{call.read("x", x), call.read("gate", gate), call.read("up", up)};
  const ops::Activation function = call.product_options(nb::none(), activation).activation;
  return call.run_or_repeat(
      operators, {static_cast<int>(function)}, [&](const ops::Context& context) {
        operators.gated_matmul(context, views[0], views[1], views[2], function);
      });
}

nb::object conv2d(ops::Operators& operators, nb::handle x, nb::handle w, Pair stride, Pair padding,
                  Pair dilation, nb::handle bias, const Name& activation) {
  OperatorCall call("conv2d");
  const std::array views{call.read("x", x), call.read("w", w)};
  const ops::ProductOptions options = call.product_options(bias, activation);
  const ops::Window window{{stride.first, stride.second},
                           {padding.first, padding.second},
                           {dilation.first, dilation.second}};
  return call.run_or_repeat(operators,
                            {stride.first, stride.second, padding.first, padding.second,
                             dilation.first, dilation.second, static_cast<int>(options.activation)},
                            [&](const ops::Context& context) {
                              operators.conv2d(context, views[0], views[1], window, options);
                            });
}

/// Causal, the scale, the window's two sides, and the cap.
using Scoring = std::tuple<bool, std::optional<double>, int64_t, int64_t, double>;

/// `attend` gets the context, the options, and where any log-sums go.
template <typename Attend>
nb::object run_attention(ops::Operators& operators, OperatorCall& call, nb::handle sinks,
                         const Scoring& scoring, bool with_log_sums, const Attend& attend,
                         bool has_constant_tables = false) {
  const auto& [causal, scale, left, right, softcap] = scoring;
  const ops::AttentionOptions options{causal,
                                      scale,
                                      {left, right},
                                      softcap,
                                      call.read_optional("sinks", sinks),
                                      has_constant_tables};
  const nb::object out =
      call.run_or_repeat(operators,
                         {causal, scale.has_value(), bits_of(scale.value_or(0)), left, right,
                          bits_of(softcap), with_log_sums, has_constant_tables},
                         [&](const ops::Context& context) {
                           TensorView logs;
                           attend(context, options, with_log_sums ? &logs : nullptr);
                         });
  return with_log_sums ? nb::make_tuple(out, call.result(1)) : out;
}

nb::object attention(ops::Operators& operators, nb::handle q, nb::handle k, nb::handle v,
                     nb::handle sinks, const Scoring& scoring, bool with_log_sums) {
  OperatorCall call("attention");
  const std::array views{call.read("q", q), call.read("k", k), call.read("v", v)};
  return run_attention(operators, call, sinks, scoring, with_log_sums,
                       [&](const auto& context, const auto& options, TensorView* logs) {
                         operators.attention(context, views[0], views[1], views[2], options, logs);
                       });
}

nb::object paged_attention(ops::Operators& operators, nb::handle q, nb::handle k, nb::handle v,
                           nb::handle table, nb::handle starts, nb::handle lengths,
                           nb::handle sinks, const Scoring& scoring, bool with_log_sums,
                           bool has_constant_tables) {
  OperatorCall call("paged_attention");
  const TensorView& queries = call.read("q", q);
  const ops::PagedCache cache{call.read("k_pages", k), call.read("v_pages", v),
                              call.read("page_table", table), call.read("query_starts", starts),
                              call.read("lengths", lengths)};
  return run_attention(
      operators, call, sinks, scoring, with_log_sums,
      [&](const auto& context, const auto& options, TensorView* logs) {
        operators.paged_attention(context, queries, cache, options, logs);
      },
      has_constant_tables);
}

nb::object attention_backward(ops::Operators& operators, nb::handle q, nb::handle k, nb::handle v,
                              nb::handle out, nb::handle logs, nb::handle gradient,
                              nb::handle logs_gradient, nb::handle sinks, const Scoring& scoring) {
  OperatorCall call("attention_backward");
  const std::array views{call.read("q", q), call.read("k", k), call.read("v", v)};
  const ops::AttentionResults results{call.read("out", out), call.read("lse", logs),
                                      call.read("grad_out", gradient),
                                      call.read_optional("grad_lse", logs_gradient)};
  run_attention(operators, call, sinks, scoring, false,
                [&](const auto& context, const auto& options, TensorView*) {
                  operators.attention_backward(context, views[0], views[1], views[2], results,
                                               options);
                });
  nb::list found;
  for (size_t left = sinks.is_none() ? 3 : 4; left > 0; --left) found.append(call.result(left - 1));
  return nb::tuple(found);
}

nb::object layer_norm(ops::Operators& operators, nb::handle x, nb::handle weight, nb::handle bias,
                      double epsilon) {
  OperatorCall call("layer_norm");
  const std::array views{call.read("x", x), call.read("weight", weight), call.read("bias", bias)};
  return call.run_or_repeat(operators, {bits_of(epsilon)}, [&](const ops::Context& context) {
    operators.layer_norm(context, views[0], views[1], views[2], epsilon);
  });
}

/// `tiles` are none, or the fields of a Config and perhaps the two sides of a cluster.
void impose_tiles(const Shape& tiles) {
  OperatorCall::never_repeats = !tiles.empty();
  if (tiles.empty()) return carver::OperatorTiles::impose({}, {});
  const auto count = [&](size_t field) { return static_cast<int>(tiles.at(field)); };
  carver::OperatorTiles::impose(
      carver::Config{count(0), count(1), count(2), count(3), count(4), count(5)},
      tiles.size() > 6 ? std::array{count(6), count(7)} : std::array{1, 1});
}

/// Far quicker than os.environ.
PyObject* imposed_target(PyObject*, PyObject*) {
  static const nb::handle unset(PyUnicode_InternFromString(""));
  const char* name = std::getenv("SMALTI_TARGET");
  return name != nullptr ? PyUnicode_DecodeFSDefault(name) : unset.inc_ref().ptr();
}

}  // namespace

void bind_operators(nb::module_& module) {
  using ops::Context;
  using ops::Operators;
  const auto tensor = nb::arg().none();  // None gets the same message as any other non-tensor.
  nb::class_<HeldWeight>(module, "RepackedWeight")
      .def_ro("tensors", &HeldWeight::tensors)
      .def_prop_ro("kind", [](const HeldWeight& held) { return held.weight.kind; })
      .def_prop_ro("shape", shape_of)
      .def_prop_ro("forms", forms_of)
      .def_prop_ro(
          "needs_preparing",
          [](const HeldWeight& held) { return held.weight.order || held.weight.kind.rounds_x(); })
      .def("with_tensors", with_tensors)
      .def("inside", inside)
      .def("without_tensors", [](const HeldWeight& held) {
        return HeldWeight{held.weight, {}};
      });
  module.def("gpu_code_places", [](int bits, bool is_sparse) {
    return places_in(programs::gpu_unit({.is_sparse = is_sparse}, bits));
  });
  module.def("gpu_position_places", [] { return places_in(programs::gpu_positions_unit()); });
  module.def("thread_count", thread_count);
  static PyMethodDef target{"imposed_target", imposed_target, METH_NOARGS, nullptr};
  module.attr("imposed_target") = nb::steal(PyCFunction_NewEx(&target, nullptr, nullptr));
  nb::class_<Operators>(module, "Operators")
      .def("sources", &Operators::sources)
      .def_prop_ro("target", &Operators::target)
      .def("repack", repack, nb::arg(), tensor, tensor, nb::arg(), nb::arg())
      .def("quant_matmul", quant_matmul, tensor, nb::arg(), tensor, nb::arg("tiles") = Shape{})
      .def(nb::init<Target, bool, bool>(), nb::arg(), nb::arg("fast_math") = false,
           nb::arg("mix") = true)
      .def_prop_ro("kernel_count", &Operators::kernel_count)
      .def_static("impose_tiles", impose_tiles)
      .def("matmul", matmul, tensor, tensor, tensor, tensor, tensor, tensor, nb::arg(),
           nb::arg("a_scale") = nb::none(), nb::arg("b_scale") = nb::none(),
           nb::arg("counts") = nb::none())
      .def("layer_norm", layer_norm, tensor, tensor, tensor, nb::arg())
      .def("gated_matmul", gated_matmul, tensor, tensor, tensor, tensor)
      .def("conv2d", conv2d, tensor, tensor, nb::arg(), nb::arg(), nb::arg(), tensor, tensor)
      .def("attention", attention, tensor, tensor, tensor, tensor, nb::arg(), nb::arg())
      .def("paged_attention", paged_attention, tensor, tensor, tensor, tensor, tensor, tensor,
           tensor, nb::arg(), nb::arg(), nb::arg())
      .def("attention_backward", attention_backward, tensor, tensor, tensor, tensor, tensor, tensor,
           tensor, tensor, nb::arg())
      .def(
          "softmax",
          [](Operators& self, nb::handle x) {
            OperatorCall call("softmax");
            const TensorView view = call.read("x", x);
            return call.run_or_repeat(self, {},
                                      [&](const Context& context) { self.softmax(context, view); });
          },
          tensor)
      .def(
          "rms_norm",
          [](Operators& self, nb::handle x, nb::handle weight, double epsilon) {
            OperatorCall call("rms_norm");
            const std::array views{call.read("x", x), call.read("weight", weight)};
            return call.run_or_repeat(self, {bits_of(epsilon)}, [&](const Context& context) {
              self.rms_norm(context, views[0], views[1], epsilon);
            });
          },
          tensor, tensor, nb::arg());
}

}  // namespace smalti::python
