// Quantised weights. smalti.quant gives contiguous arrays of the right types.
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>

#include <algorithm>

#include "bindings.h"
#include "quant/scale_search.h"
#include "quant/weight.h"
#include "runtime/thread_pool.h"

namespace smalti::python {
namespace {

template <typename T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

template <typename T>
std::span<T> span_of(const Array<T>& array, int64_t size) {
  if (static_cast<int64_t>(array.size()) != size) internal_error("an array has the wrong size");
  return {array.data(), array.size()};
}

/// The weight's own memory, which lives as long as the array does.
template <typename T>
nb::ndarray<nb::numpy, T> contents(std::vector<T>& values, int64_t rows) {
  return {values.data(), {static_cast<size_t>(rows), values.size() / rows}};
}

void list_trials(const quant::ScaleSearch& search, int round, const Array<const float>& scales,
                 const Array<const float>& extremes, const Array<float>& trials) {
  constexpr int kTrials = quant::ScaleSearch::kTrials;
  const auto count = static_cast<int64_t>(scales.size());
  const std::span furthest = span_of(extremes, count);
  const std::span found = span_of(trials, count * kTrials);
  parallel_for(count, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      std::ranges::copy(search.trials(round, scales.data()[i], furthest[i]), &found[i * kTrials]);
  });
}

}  // namespace

void bind_quant(nb::module_& module) {
  using quant::Weight;
  const auto released = nb::call_guard<nb::gil_scoped_release>();
  nb::class_<Weight>(module, "Weight")
      .def("__init__",
           [](Weight* self, const std::string& type, int64_t group, const std::string& scale_type,
              bool has_zeros, bool is_sparse, const std::vector<float>& table, int64_t experts,
              int64_t rows, int64_t columns, int64_t block, bool has_minimums) {
             new (self) Weight({type_named(type), group, type_named(scale_type), has_zeros,
                                is_sparse, table, block, has_minimums},
                               experts, rows, columns);
           })
      .def_prop_ro("codes", [](Weight& w) { return contents(w.codes.bytes, w.all_rows()); })
      .def_prop_ro("positions", [](Weight& w) { return contents(w.positions.bytes, w.all_rows()); })
      .def_prop_ro("zeros", [](Weight& w) { return contents(w.zeros.bytes, w.scale_rows()); })
      .def_prop_ro("scales", [](Weight& w) { return contents(w.scales, w.scale_rows()); })
      .def_prop_ro("minimums", [](Weight& w) { return contents(w.minimums, w.all_rows()); })
      .def_prop_ro("block_scales", [](Weight& w) { return contents(w.block_scales, w.all_rows()); })
      .def_prop_ro("block_minimums",
                   [](Weight& w) { return contents(w.block_minimums, w.all_rows()); })
      .def_prop_ro("levels", [](const Weight& w) { return w.format.levels(); })
      .def_rw("factor", &Weight::factor)
      .def_rw("order", &Weight::order)
      .def("check", &Weight::check, released)
      .def(
          "quantize",
          [](Weight& w, const Array<const float>& values, double limit, bool searches) {
            const quant::Loss loss =
                quant::quantize(span_of(values, w.all_rows() * w.columns), w, limit, searches);
            return std::pair(loss.relative, loss.largest);
          },
          released)
      .def(
          "choose_scales",
          [](Weight& w, const Array<const float>& extremes, double limit) {
            quant::choose_scales(span_of(extremes, 2 * w.all_rows() * w.groups()), w, limit);
          },
          released)
      .def("check_order", &Weight::check_order)
      .def(
          "dequantize",
          [](const Weight& w, const Array<float>& values) {
            w.dequantize(span_of(values, w.all_rows() * w.columns));
          },
          released);

  using quant::ScaleSearch;
  nb::class_<ScaleSearch>(module, "ScaleSearch")
      .def(nb::init<const Weight&, double>())
      .def_ro_static("trial_count", &ScaleSearch::kTrials)
      .def_prop_ro("rounds", &ScaleSearch::rounds)
      .def_prop_ro("origin", &ScaleSearch::origin)
      .def_prop_ro("resolution", &ScaleSearch::resolution)
      .def_prop_ro("table",
                   [](const ScaleSearch& search) {
                     return nb::ndarray<nb::numpy, const int32_t>(search.table().data(),
                                                                  {search.table().size()});
                   })
      .def("list_trials", list_trials, released);

  module.def("code_values", [](const std::string& name) {
    const DataType type = type_named(name);
    std::vector<double> values;
    for (uint64_t code = 0; code < uint64_t{1} << std::min<int>(type.bits, 16); ++code)
      values.push_back(Scalar::from_bits(type, code).as_double());
    return values;
  });
  module.def("nearest_codes", [](const std::string& name, const Array<const double>& values,
                                 const Array<uint8_t>& codes) {
    const DataType type = type_named(name);
    const quant::Rounder rounder({.type = type, .has_zeros = type.is_integer()});
    const auto size = static_cast<int64_t>(values.size());
    std::ranges::transform(span_of(values, size), span_of(codes, size).begin(), std::cref(rounder));
  });
}

}  // namespace smalti::python
