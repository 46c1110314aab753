#include "plan/pins.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "cost/planned_work.h"
#include "plan/rules.h"

namespace smalti::plan {
namespace {

/// A pinned field that a kernel did not get.
struct Breach {
  Plan pinned;  ///< That field alone.
  const char* needs;
  const char* keyword;  ///< Of the notes that tell why.
};

/// A pin names the start of an instruction, or any part of a mix.
bool has_covers(std::vector<std::string> pins, const std::vector<std::string>& covers) {
  if (pins.size() == 1 && covers.size() > 1) pins.resize(covers.size(), std::string(pins[0]));
  return std::ranges::equal(pins, covers, [](const std::string& pin, const std::string& cover) {
    return (" " + cover).find(" " + pin) != std::string::npos;
  });
}

std::optional<Breach> find_breach(const Plan& pins, const Plan& got) {
  std::optional<Breach> found;
  const auto check = [&](auto field, const char* needs, const char* keyword) {
    Plan alone;
    alone.*field = pins.*field;
    if (!found && alone != Plan{} && pins.*field != got.*field) found = {alone, needs, keyword};
  };
  check(&Plan::threads, "a kernel that never depends on its number of threads", "threads");
  check(&Plan::stages, "a pipelined loop, or a loop that loads tiles and multiplies them", "stage");
  check(&Plan::split, "a loop that only adds to fragments of 32 bits or more", "not split");
  check(&Plan::tail, "a split sum, and a grid of fixed size that is longer than its tail",
        "not split");
  check(&Plan::cluster_merge, "a split among 2 to 8 blocks, with no tail and no other cluster",
        "not split");
  check(&Plan::realign, "a loop that loads tiles of a tensor with unaligned rows", "realign");
  check(&Plan::shift, "a grid of tiles whose rows or columns are computed apart, and only stored",
        "last tile");
  check(&Plan::producer,
        "a pipelined load that TMA can do, up to 512 threads in whole warpgroups, and room for 128 "
        "more",
        "TMA");
  check(&Plan::persistent, "a producer, and blocks that do the same work in tiles that all fit",
        "persistent");
  check(&Plan::cluster,
        "a producer, a product by wgmma, neighbours along x and y that load the same tiles, and a "
        "grid that is whole clusters or has a last tile that can shift",
        "cluster");
  check(&Plan::order, "a pipelined loop whose length changes along the grid", "order");
  check(&Plan::overlap,
        "a producer, and a loop of two stages or more that starts and ends with a product by wgmma",
        "overlap");
  check(&Plan::early_launch, "a GPU with programmatic dependent launch", "launch");
  if (!has_covers(pins.cover, got.cover))
    check(&Plan::cover, "a name for each T.gemm, of what suits its types, shape and threads",
          "product");
  check(&Plan::blocking, "a block for each T.gemm whose sums fit the registers", "T.gemm");
  check(&Plan::packing, "letters for each T.gemm, with every operand that it cannot use in place",
        "packed");
  return found;
}

[[noreturn]] void refuse(const Kernel& kernel, const Breach& breach, const Plan& got,
                         const Function& lowered) {
  std::string way_out = fmt::format("That needs {}.", breach.needs);
  for (const Note& note : lowered.notes) {
    if (note.text.find(breach.keyword) != std::string::npos && way_out.size() < 600)
      way_out += fmt::format(" Here, {}.", note.text);
  }
  throw CompileError(
      kernel.location,
      fmt::format("the plan pins {}, and the kernel cannot have that", to_string(breach.pinned)),
      fmt::format("{} It can have {{{}}}.", way_out, to_string(got)));
}

}  // namespace

bool allows_swapping(const Machine& machine, const CompileOptions& options) {
  return options.warpgroup_matrices && machine.offers(Meaning::AsyncMultiplyAccumulate);
}

Plan applicable(Plan pins, const Machine& machine, const CompileOptions& options) {
  const bool names_gpu = std::ranges::any_of(pins.cover, [](const std::string& name) {
    return name.find("mma") != std::string::npos || name.starts_with("swapped") ||
           name.starts_with("bf16x6") || name == "scalar";
  });
  const bool names_any = std::ranges::any_of(pins.cover, std::not_fn(&std::string::empty));
  if (machine.kind != MachineKind::Gpu) {
    if (names_gpu) pins.cover.clear();
    return {.split = pins.split,
            .cover = pins.cover,
            .packing = pins.packing,
            .blocking = pins.blocking};
  }
  pins.packing.clear();
  pins.blocking.clear();
  if (!allows_producer(machine, options)) {
    for (auto field : {&Plan::producer, &Plan::persistent, &Plan::overlap}) (pins.*field).reset();
  }
  if (!allows_producer(machine, options) || !allows_clusters(machine) ||
      !allows_swapping(machine, options))
    pins.cluster.reset();
  if (!machine.offers(Meaning::MoveRemote)) pins.cluster_merge.reset();
  if (!machine.offers(Meaning::LaunchOrder)) pins.early_launch.reset();
  if (!names_any || (cost::swaps_operands(pins) && !allows_swapping(machine, options)))
    pins.cover.clear();
  return pins;
}

std::vector<Plan> plans_of(const Function& program, const Function& lowered, const Machine& machine,
                           const CompileOptions& options) {
  std::vector<Plan> plans;
  for (const Kernel& kernel : program.kernels) {
    const Plan pins = applicable(kernel.plan, machine, options);
    // Of a kernel's versions and parts, the first that has the pins and the most products.
    const Plan* best = nullptr;
    const auto rank = [&](const Plan& plan) {
      return std::pair(!find_breach(pins, plan), plan.cover.size());
    };
    for (const Kernel& each : lowered.kernels) {
      if (each.origin != kernel.origin || each.is_auxiliary) continue;
      if (best == nullptr || rank(each.plan) > rank(*best)) best = &each.plan;
    }
    plans.push_back(best != nullptr ? *best : pins);
    if (const auto breach = find_breach(pins, plans.back()))
      refuse(kernel, *breach, plans.back(), lowered);
  }
  return plans;
}

}  // namespace smalti::plan
