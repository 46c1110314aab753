// Plans for a mesh, and their simulations.
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include <cmath>

#include "bindings.h"
#include "driver/compile.h"
#include "mesh/emit/emit.h"
#include "mesh/plan/planner.h"
#include "mesh/simulate/replay.h"
#include "mesh/simulate/simulator.h"
#include "mesh/simulate/threads.h"
#include "passes/sparse_products.h"

namespace smalti::python {
namespace {

/// Runs one plan, and leaves its simulation in `result`.
class PlanRun final : public Executable {
 public:
  PlanRun(const mesh::Plan& plan, mesh::Simulation& result) : plan_(plan), result_(result) {}

  void run(const Call& call) const override {
    plan_.check(call);
    result_ = mesh::simulate(plan_.programs(), &call);
  }
  std::string source() const override { return ""; }
  std::vector<Note> notes() const override { return {}; }

 private:
  const mesh::Plan& plan_;
  mesh::Simulation& result_;
};

std::vector<mesh::Plan> plan(const Function& function, const Machine& machine, size_t topk,
                             const std::string& dataflow, bool fast_math, int fidelity,
                             const std::map<std::string, int64_t>& sizes,
                             const std::map<std::string, int>& block_floats,
                             const std::map<std::string, std::vector<int32_t>>& examples) {
  const auto family =
      enumerator<mesh::Family>(dataflow, {"any", "no-reuse", "multicast-1d", "multicast-2d"});
  const nb::gil_scoped_release release;
  return mesh::plan(expand_sparse_products(canonical_form(function, DeviceKind::Cpu).function),
                    machine, {topk, family, fast_math, fidelity, sizes, block_floats, examples});
}

/// The seconds, the DRAM bytes, the links and channels that carried any, the timeline, and the
/// calls.
nb::tuple simulate(const mesh::Plan& plan, const Function& function, const nb::tuple& values) {
  mesh::Simulation result;
  if (values.size() == 0) {
    const nb::gil_scoped_release release;
    result = mesh::simulate(plan.programs(), nullptr);
  } else {
    call_once({canonical_form(function, DeviceKind::Cpu).signature,
               std::make_unique<PlanRun>(plan, result)},
              values);
  }
  const Mesh& mesh = plan.setting->mesh();
  const double hertz = plan.setting->machine.hertz;
  nb::list links;
  for (int link = 0; link < std::ssize(result.link_bytes); ++link) {
    constexpr std::array kNames{"east", "west", "south", "north", "inject", "eject"};
    const int router = link / kPorts;
    const int64_t bytes = result.link_bytes[link];
    if (bytes == 0) continue;
    links.append(nb::make_tuple(router / mesh.width / mesh.height, router % mesh.width,
                                router / mesh.width % mesh.height, kNames[link % kPorts], bytes,
                                static_cast<double>(bytes) / mesh.link_bytes / result.cycles));
  }
  nb::list timeline;
  for (const mesh::Span& span : result.timeline) {
    timeline.append(nb::make_tuple(span.column, span.row,
                                   mesh::kRoleNames[static_cast<size_t>(span.role)],
                                   span.start / hertz, span.end / hertz));
  }
  return nb::make_tuple(result.cycles / hertz, result.dram_bytes, links, result.channel_bytes,
                        timeline, result.calls);
}

/// For each kernel: the label of each core that is used, and each load's multicasts.
nb::list layout(const mesh::Plan& plan) {
  nb::list kernels;
  for (const mesh::KernelPlan& kernel : plan.kernels) {
    const mesh::Placement& placement = kernel.placement;
    nb::list cores;
    for (int row = 0; row < placement.used[1]; ++row) {
      for (int column = 0; column < placement.used[0]; ++column) {
        const mesh::PerAxis blocks = placement.first_block(column, row);
        cores.append(nb::make_tuple(
            column, row,
            std::vector(blocks.begin(), blocks.begin() + std::ssize(kernel.flow->axes))));
      }
    }
    nb::list multicasts;
    for (size_t index = 0; index < placement.routes.size(); ++index) {
      const mesh::Route& route = placement.routes[index];
      if (route.group_size() == 1) continue;
      nb::list groups;
      for (const auto& [left, top, column, row] : placement.groups(route))
        groups.append(nb::make_tuple(left, top, column, row));
      multicasts.append(nb::make_tuple(kernel.flow->transfers[index].region.buffer()->name,
                                       route.group[0], route.group[1], groups));
    }
    std::vector<std::string> axes;
    for (const mesh::Axis& axis : kernel.flow->axes) axes.push_back(axis.variable->name);
    kernels.append(nb::make_tuple(axes, cores, multicasts));
  }
  return kernels;
}

nb::tuple floor_plan(const mesh::Plan& plan) {
  const Mesh& mesh = plan.setting->mesh();
  nb::list channels;
  for (const Place& place : mesh.channels) channels.append(nb::make_tuple(place.x, place.y));
  return nb::make_tuple(mesh.width, mesh.height, mesh.columns, mesh.rows, channels);
}

const Mesh& mesh_of(const Machine& machine) {
  if (!machine.mesh) throw CompileError({}, machine.name + " is not a mesh");
  return *machine.mesh;
}

/// A call is its entry's name, and then the fields of a CallSize. "on_second" is work of that many
/// cycles on the thread of the matrix unit.
using NamedCall = std::tuple<std::string, int64_t, int64_t, int64_t, int64_t, double, bool>;

double time_calls(const Machine& machine, const std::vector<NamedCall>& calls) {
  mesh_of(machine);
  mesh::Threads threads;
  for (const auto& [name, a_bytes, b_bytes, height, width, cycles, adds] : calls) {
    threads.run(name == "on_second"
                    ? mesh::CallCost{.matrix = cycles}
                    : mesh::cost_of(mesh::tensix(name),
                                    {a_bytes, b_bytes, height, width, cycles, adds}, machine));
  }
  return threads.finished();
}

/// The fields of a ReplayStep, with its kind by name.
using NamedStep = std::tuple<std::string, int, int64_t, std::vector<int64_t>>;

/// In seconds.
double replay(const Machine& machine,
              const std::vector<std::pair<int, std::vector<NamedStep>>>& named) {
  std::vector<mesh::Script> scripts;
  for (const auto& [core, steps] : named) {
    scripts.push_back({core});
    for (const auto& [kind, number, amount, items] : steps) {
      scripts.back().steps.push_back(
          {enumerator<mesh::ReplayStep::Kind>(
               kind, {"read", "write", "send", "finish", "signal", "await", "work"}),
           number, amount, items});
    }
  }
  return mesh::replay(mesh_of(machine), scripts) / machine.hertz;
}

}  // namespace

void bind_mesh(nb::module_& module) {
  module.def("mesh_machine", [](const std::string& name) { return mesh_machine(name); });
  module.def("plan_mesh", plan);
  module.def("time_mesh_calls", time_calls);
  module.def("replay_on_mesh", replay);
  nb::class_<mesh::Plan>(module, "MeshPlan")
      .def_prop_ro("seconds",
                   [](const mesh::Plan& self) {
                     return self.prediction().cycles / self.setting->machine.hertz;
                   })
      .def_prop_ro(
          "dram_bytes",
          [](const mesh::Plan& self) { return std::llround(self.prediction().dram_bytes); })
      .def("notes",
           [](const mesh::Plan& self) {
             nb::list notes;
             for (const auto& [at, text, warning, cover] : self.notes()) {
               notes.append(nb::make_tuple(at ? at->file : "", at ? at->line : 0, text));
             }
             return notes;
           })
      .def("programs", [](const mesh::Plan& self) { return to_string(self.programs()); })
      .def("simulate", simulate)
      .def("layout", layout)
      .def("floor_plan", floor_plan)
      .def("metalium_project", [](const mesh::Plan& self) {
        return mesh::emit_metalium(*self.setting, self.programs());
      });
}

}  // namespace smalti::python
