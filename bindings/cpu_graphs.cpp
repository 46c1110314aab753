#include "cpu_graphs.h"

#include "cpu/run_log.h"

namespace smalti::python {
namespace {

class CpuGraph {
 public:
  /// Calls `work`, which may touch its tensors' elements only through kernels for the CPU. Those
  /// kernels, and the tensors that it does not allocate, must outlive the graph.
  explicit CpuGraph(const nb::callable& work) {
    const cpu::RunLog::Scope logging(runs_);
    const ThreadCurrent capturing(*this);
    work();
  }

  void keep(nb::handle tensor) { kept_.append(tensor); }

  void replay() const {
    const nb::gil_scoped_release release;
    runs_.repeat();
  }

 private:
  cpu::RunLog runs_;
  nb::list kept_;
};

}  // namespace

void keep_for_graph(nb::handle tensor) {
  if (CpuGraph* graph = ThreadCurrent<CpuGraph>::get()) graph->keep(tensor);
}

void bind_cpu_graphs(nb::module_& module) {
  nb::class_<CpuGraph>(module, "CpuGraph")
      .def(nb::init<nb::callable>())
      .def("replay", &CpuGraph::replay);
}

}  // namespace smalti::python
