// What fitting the cost model's constants needs: kernels that are priced again and again, and the
// tilings of the operators' products.
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include "arch/constants.h"
#include "bindings.h"
#include "carver/product_tiles.h"
#include "carver/quant_tiles.h"
#include "ops/calls.h"
#include "plan/planner.h"

namespace smalti::python {
namespace {

using Constants = std::map<std::string, double>;

/// Functions that were timed on one machine, each under the plans that it had.
class Timed {
 public:
  Timed(cost::Model model, bool has_warm_cache) : model_(model.with({}, has_warm_cache)) {}

  void add(const Function& function, const cost::Sizes& sizes) {
    std::vector<Planned>& kernels = functions_.emplace_back();
    for (const cost::KernelWork& work : cost::workload_of(function, sizes).kernels) {
      const plan::Choice choice = plan::choose(work, model_);
      kernels.push_back({cost::under_plan(work, choice.wish), choice.outcome});
    }
  }

  std::vector<double> seconds(const Constants& constants) const {
    const cost::Model model = model_.with(constants, model_.has_warm_cache());
    std::vector<double> all;
    for (const std::vector<Planned>& kernels : functions_) {
      double& total = all.emplace_back();
      for (const auto& [work, outcome] : kernels) {
        total += model.machine().kind == MachineKind::Gpu
                     ? predict_on_gpu(work, outcome.plan, outcome.footprint, model).seconds
                     : predict_on_cpu(work, model).seconds;
      }
    }
    return all;
  }

 private:
  struct Planned {
    cost::PlannedWork work;
    plan::Outcome outcome;
  };

  cost::Model model_;
  std::vector<std::vector<Planned>> functions_;
};

/// A tiling is m, n, k, threads, stages, the split, and a cluster's blocks along x and y, and
/// whether the split merges in a cluster.
class OperatorProduct {
 public:
  OperatorProduct(const std::string& type_name, const std::string& order, const Shape& sizes,
                  const Shape& alignments)
      : problem_{sizes.at(0), sizes.at(1), sizes.at(2), alignments.at(0), alignments.at(1)} {
    const DataType type = type_named(type_name);
    const DataType result = type == kInt8 ? kInt32 : type.bits == 8 ? kBFloat16 : type;
    kind_ = {outer_type(type),
             order.at(0) == 'T',
             order.at(1) == 'T',
             {.result = outer_type(result)},
             ops::column_multiple(problem_.n, result),
             type.is_float() && type.bits == 8};
  }

  cost::Sizes sizes() const { return carver::sizes_of(kind_, problem_); }

  Function program(const std::array<int, 9>& tiling, const Machine& machine) const {
    const auto [m, n, k, threads, stages, split, x, y, in_cluster] = tiling;
    carver::ProductTiles tiles =
        carver::with_tiling(kind_, {m, n, k, threads, stages, split}, {x, y}, machine);
    tiles.plan.cluster_merge = in_cluster != 0;
    return product_program(kind_, tiles);
  }

  /// The chosen one, and then all with their predicted seconds.
  std::pair<Shape, std::vector<std::pair<Shape, double>>> tilings(const cost::Model& model) const {
    const carver::ProductChooser chooser(kind_, model);
    std::vector<std::pair<Shape, double>> all;
    for (const auto& [tiles, seconds] : chooser.priced(problem_, model))
      all.emplace_back(numbers_of(tiles), seconds);
    return {numbers_of(chooser.best(carver::class_of(problem_), model)), all};
  }

 private:
  static Shape numbers_of(const carver::ProductTiles& tiles) {
    const carver::Config& c = tiles.config;
    const auto [x, y] = *tiles.plan.cluster;
    return {c.m,       c.n,      c.k,
            c.threads, c.stages, *tiles.plan.split,
            x,         y,        carver::code_of(cost::merges_in_cluster(tiles.plan))};
  }

  carver::ProductKind kind_;
  carver::ProductSizes problem_;
};

/// A tiling is the numbers of its QuantTiles.
struct QuantProduct {
  QuantProduct(const programs::QuantKind& kind, const Shape& sizes)
      : kind(kind), problem{sizes.at(0), sizes.at(1), sizes.at(2)} {}

  cost::Sizes sizes(const Shape& tiling) const {
    return carver::sizes_of(kind, carver::quant_tiles_from(tiling), problem);
  }

  Function program(const Shape& tiling) const {
    return function_of(
        [&] { return programs::gpu_quant_matmul(kind, carver::quant_tiles_from(tiling)); });
  }

  /// The best first.
  std::vector<Shape> tilings(const cost::Model& model) const {
    std::vector<Shape> all;
    for (const auto& [tiles, seconds] : carver::QuantChooser(kind).ranked(problem, model))
      all.push_back(carver::numbers_of(tiles));
    return all;
  }

  programs::QuantKind kind;
  carver::QuantSizes problem;
};

}  // namespace

void bind_calibration(nb::module_& module) {
  module.def("constants_of", constants_of);
  nb::class_<Timed>(module, "Timed")
      .def(nb::init<cost::Model, bool>())
      .def("add", &Timed::add)
      .def("seconds", &Timed::seconds);
  nb::class_<OperatorProduct>(module, "OperatorProduct")
      .def(nb::init<const std::string&, const std::string&, const Shape&, const Shape&>())
      .def_prop_ro("sizes", &OperatorProduct::sizes)
      .def("program", &OperatorProduct::program)
      .def("tilings", &OperatorProduct::tilings);
  nb::class_<QuantProduct>(module, "QuantProduct")
      .def(nb::init<const programs::QuantKind&, const Shape&>())
      .def("sizes", &QuantProduct::sizes)
      .def("program", &QuantProduct::program)
      .def("tilings", &QuantProduct::tilings);
}

}  // namespace smalti::python
