// The cost model, computations, schedules and their hints.
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>

#include <algorithm>

#include "bindings.h"
#include "carver/confirm.h"
#include "carver/devices.h"
#include "carver/product_tiles.h"
#include "carver/templates.h"
#include "plan/planner.h"

namespace smalti::python {
namespace {

/// What tuning records know a machine by. The host's measured units are left out: they could differ
/// between runs, and stored records name it with these.
std::string record_name(Machine machine) {
  if (machine.kind != MachineKind::Cpu || machine.fingerprint() != host_machine().fingerprint())
    return machine.fingerprint();
  machine.units = {{"fma", 2}};
  if (machine.has("amx_bf16") || machine.has("amx_int8")) machine.units.push_back({"amx", 1});
  return machine.fingerprint();
}

using carver::Computation;
using carver::Config;
using carver::Schedule;
using cost::Estimate;
using cost::Model;
using AxisList = std::vector<std::pair<Expr, int64_t>>;

carver::Axes axes_of(const AxisList& list) {
  carver::Axes axes;
  for (const auto& [variable, extent] : list) axes.push_back({variable, extent});
  return axes;
}

carver::ProductTypes product_types(const std::array<std::string, 3>& names, bool with_bias) {
  return {type_named(names[0]), type_named(names[1]), type_named(names[2]), with_bias};
}

/// The tiles that the operators would rank for a product like the workload's, if it has one.
std::vector<Config> product_tiles(const cost::Workload& workload, const Model& model) {
  for (const cost::Section& section : workload.kernels.at(0).sections) {
    if (section.products.empty()) continue;
    const Gemm& gemm = section.products[0].gemm;
    const DataType type = gemm.a.type();
    if (!model.has_matrix_unit(type, gemm.c.type())) break;
    const carver::Epilogue epilogue{.result = v1::float16, .gated = section.products.size() > 1};
    return carver::tiles_for({outer_type(type), gemm.transpose_a, gemm.transpose_b, epilogue, 8},
                             model);
  }
  return {};
}

void bind_machines(nb::module_& module) {
  module.def("built_in_gpus", built_in_gpus);
  module.def("gpu_machine", gpu_machine);
  module.def("gpu_named", carver::gpu_named);
  module.def("present_gpu", carver::present_gpu);
  module.def("present_cpu", carver::present_cpu);
  module.def("parse_machine", &Machine::parse);
  module.def("machine_facts", [](const Machine& machine) {
    nb::dict memories;
    for (const MemoryLevel& level : machine.memories)
      memories[level.name.c_str()] = nb::make_tuple(level.bytes, level.bytes_per_second);
    nb::list per_core;
    for (const MemoryLevel& level : machine.memories) {
      if (level.per_core) per_core.append(level.name);
    }
    nb::dict units;
    for (const Unit& unit : machine.units) units[unit.name.c_str()] = unit.count;
    nb::dict facts;
    facts["per_core"] = per_core;
    facts["units"] = units;
    facts["kind"] = std::array{"gpu", "cpu", "mesh"}.at(static_cast<size_t>(machine.kind));
    facts["has_back_end"] = machine.has_back_end();
    facts["features"] = machine.features;
    facts["hertz"] = machine.hertz;
    facts["threads_per_core"] = machine.threads_per_core;
    facts["warp_size"] = machine.warp_size;
    facts["peaks"] = machine.peaks;
    facts["matrix_shape"] = machine.matrix_shape;
    facts["memories"] = memories;
    facts["fingerprint"] = record_name(machine);
    return facts;
  });
  module.def("changed_machine",
             [](Machine machine, int cores, int warp_size, int64_t shared_per_block,
                const std::map<std::string, std::pair<int64_t, double>>& memories) {
               for (auto& [type, peak] : machine.peaks)
                 peak *= static_cast<double>(cores) / machine.cores;
               machine.cores = cores;
               machine.warp_size = warp_size;
               machine.shared_bytes_per_block = shared_per_block;
               for (MemoryLevel& level : machine.memories)
                 std::tie(level.bytes, level.bytes_per_second) = memories.at(level.name);
               return machine;
             });
}

void bind_model(nb::module_& module) {
  nb::class_<cost::Workload>(module, "Workload")
      .def("__init__",
           [](cost::Workload* self, const Function& function, const cost::Sizes& sizes) {
             new (self) cost::Workload(cost::workload_of(function, sizes));
           })
      .def_ro("is_guess", &cost::Workload::is_guess)
      .def_prop_ro("covers_results",
                   [](const cost::Workload& self) {
                     return std::ranges::all_of(self.kernels, [](const cost::KernelWork& work) {
                       return work.freedom.can_shift[0] && work.freedom.can_shift[1];
                     });
                   })
      .def("product_tiles", product_tiles)
      .def("as_config", carver::config_of)
      .def("tiling", carver::tiling_of);

  nb::class_<Estimate>(module, "Estimate")
      .def_ro("seconds", &Estimate::seconds)
      .def_ro("obstacle", &Estimate::obstacle)
      .def_ro("limits", &Estimate::limits)
      .def_ro("dram_bytes", &Estimate::dram_bytes)
      .def_ro("block_bytes", &Estimate::block_bytes)
      .def_ro("near_bytes", &Estimate::near_bytes)
      .def_ro("blocks", &Estimate::blocks)
      .def_ro("tile_bytes", &Estimate::tile_bytes)
      .def_ro("threads", &Estimate::threads)
      .def_ro("registers", &Estimate::registers)
      .def_ro("blocks_per_core", &Estimate::blocks_per_core)
      .def_ro("waves", &Estimate::waves)
      .def_ro("uses_matrix_units", &Estimate::uses_matrix_units);

  nb::class_<Model>(module, "Model")
      .def(nb::init<Machine, const CompileOptions&>())
      .def_prop_ro("machine", &Model::machine)
      .def_prop_ro("limit_names",
                   [](const Model& self) {
                     std::array<std::string_view, cost::kLimits> names;
                     for (size_t i = 0; i < names.size(); ++i)
                       names[i] = limit_name(static_cast<cost::Limit>(i), self.machine().kind);
                     return names;
                   })
      .def("has_matrix_unit",
           [](const Model& self, const std::string& operand, const std::string& sum) {
             const auto types = std::pair(DataType::parse(operand), DataType::parse(sum));
             return types.first && types.second &&
                    self.has_matrix_unit(*types.first, *types.second);
           })
      .def("predict",
           [](const Model& self, const cost::Workload& work) { return plan::predict(work, self); })
      .def("confirm", [](const Model& self, const Function& function, const cost::Sizes& sizes) {
        const carver::Confirmed confirmed = carver::confirm(function, sizes, self);
        return nb::make_tuple(confirmed.function, confirmed.plans, confirmed.estimate);
      });
}

void bind_computations(nb::module_& module) {
  module.def("placeholder", [](std::string name, const std::string& type, const Shape& shape) {
    return BufferHandle{carver::placeholder(std::move(name), type_named(type), shape)};
  });
  nb::class_<Computation>(module, "Computation")
      .def("__init__",
           [](Computation* self, std::string name, const std::vector<BufferHandle>& parameters) {
             new (self) Computation{std::move(name)};
             for (const BufferHandle& handle : parameters)
               self->parameters.push_back(handle.buffer);
           })
      .def("add_stage",
           [](Computation& self, const BufferHandle& tensor, const AxisList& axes,
              const Expr& value, const AxisList& reduced, const std::string& op) {
             self.stages.push_back(
                 {tensor.buffer, axes_of(axes), value, axes_of(reduced), parse_op(op).value()});
           })
      .def_prop_ro("outputs", &Computation::outputs)
      .def("plain_function", carver::plain_function)
      .def("schedule", carver::schedule_of)
      .def_static("matmul",
                  [](const std::array<int64_t, 3>& sizes, bool transpose_a, bool transpose_b,
                     const std::array<std::string, 3>& types, bool with_bias) {
                    return carver::matmul(sizes[0], sizes[1], sizes[2], transpose_a, transpose_b,
                                          product_types(types, with_bias));
                  })
      .def_static("convolution",
                  [](const Shape& image, const std::array<int64_t, 5>& window,
                     const std::array<std::string, 3>& types, bool with_bias) {
                    const auto [filters, kernel, stride, dilation, padding] = window;
                    return carver::convolution(image, filters, kernel, stride, dilation, padding,
                                               product_types(types, with_bias));
                  })
      .def_static("reduction",
                  [](const std::string& structure, const Shape& shape, const std::string& type) {
                    return carver::reduction(structure, shape, type_named(type));
                  })
      .def_static("elementwise", [](const Shape& shape, const std::string& type) {
        return carver::elementwise(shape, type_named(type));
      });
  module.def("fused_attention", [](const std::array<int64_t, 4>& extents, int64_t size, bool causal,
                                   const std::string& type, const std::string& result_type) {
    const carver::AttentionKind kind{outer_type(type_named(type)), size, size, causal,
                                     outer_type(type_named(result_type))};
    const carver::AttentionSizes sizes{extents[0], extents[1], extents[2], extents[3]};
    std::unique_ptr<Schedule> schedule = std::make_unique<carver::AttentionSchedule>(kind, sizes);
    return std::pair(carver::attention(kind, sizes), std::move(schedule));
  });
}

void bind_schedules(nb::module_& module) {
  nb::class_<Config>(module, "Config")
      .def(nb::init<int64_t, int64_t, int64_t, int, int, int>())
      .def_ro("m", &Config::m)
      .def_ro("n", &Config::n)
      .def_ro("k", &Config::k)
      .def_ro("threads", &Config::threads)
      .def_ro("stages", &Config::stages)
      .def_ro("split", &Config::split);
  nb::class_<carver::Tiling>(module, "Tiling")
      .def_ro("block", &carver::Tiling::block)
      .def_ro("thread", &carver::Tiling::thread)
      .def_ro("warp", &carver::Tiling::warp)
      .def_ro("rstep", &carver::Tiling::rstep)
      .def_ro("reduce_thread", &carver::Tiling::reduce_thread)
      .def_ro("vectorize", &carver::Tiling::vectorize)
      .def_ro("panel", &carver::Tiling::panel);
  nb::class_<Schedule>(module, "Schedule")
      .def("program", &Schedule::program)
      .def("tiling", &Schedule::tiling)
      .def("rank", [](const Schedule& self, const Model& model) {
        std::vector<std::pair<Config, Estimate>> ranked;
        for (carver::Hint& hint : rank(self, model))
          ranked.emplace_back(hint.config, std::move(hint.estimate));
        return ranked;
      });
}

}  // namespace

void bind_carver(nb::module_& module) {
  bind_machines(module);
  bind_model(module);
  bind_computations(module);
  bind_schedules(module);
}

}  // namespace smalti::python
