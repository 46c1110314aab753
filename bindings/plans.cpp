// Plans, and the pinning of their fields. smalti/_plans.py checks the values.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>

#include <algorithm>

#include "bindings.h"
#include "ir/plan.h"

namespace smalti::python {
namespace {

using NamedOrder = std::pair<std::string, int>;

std::optional<NamedOrder> order_of(const Plan& plan) {
  if (!plan.order) return std::nullopt;
  return NamedOrder(order_names().at(static_cast<size_t>(plan.order->kind)), plan.order->panel);
}

void set_order(Plan& plan, const NamedOrder& order) {
  const auto place = std::ranges::find(order_names(), order.first) - order_names().begin();
  plan.order = {static_cast<BlockOrder::Kind>(place), order.second};
}

}  // namespace

void bind_plans(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def(nb::init<>())
      .def_rw("threads", &Plan::threads)
      .def_rw("stages", &Plan::stages)
      .def_rw("producer", &Plan::producer)
      .def_rw("persistent", &Plan::persistent)
      .def_rw("cluster", &Plan::cluster)
      .def_prop_rw("order", order_of, set_order)
      .def_rw("split", &Plan::split)
      .def_rw("tail", &Plan::tail)
      .def_rw("realign", &Plan::realign)
      .def_rw("shift", &Plan::shift)
      .def_rw("overlap", &Plan::overlap)
      .def_rw("cluster_merge", &Plan::cluster_merge)
      .def_rw("early_launch", &Plan::early_launch)
      .def_rw("cover", &Plan::cover)
      .def_rw("packing", &Plan::packing)
      .def_rw("blocking", &Plan::blocking);
}

}  // namespace smalti::python
