#include "plan/carry_out.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "ir/walk.h"
#include "passes/realign_rows.h"
#include "passes/simplify.h"
#include "passes/split_sums.h"
#include "passes/spread_rows.h"
#include "passes/swap_operands.h"
#include "passes/tile_axes.h"
#include "plan/pins.h"
#include "plan/planner.h"
#include "plan/rules.h"

namespace smalti::plan {
namespace {

void make_wish(const Function& function, Kernel& kernel, const Machine& machine,
               const CompileOptions& options) {
  const auto loops_over_tiles = [](const Stmt& stmt) {
    return (stmt.kind() == StmtKind::For && contains({stmt}, is_collective)) ||
           stmt.kind() == StmtKind::Gemm;
  };
  const bool on_gpu = machine.kind == MachineKind::Gpu;
  if (on_gpu && contains(kernel.body, loops_over_tiles)) {
    if (const auto work = work_of(function, kernel, cost::freedom_of(function, kernel), {})) {
      const cost::Model model(machine, options);
      const Choice chosen = choose(*work, model);
      kernel.plan = with_more_stages(*work, chosen, model);
      if (kernel.plan.stages != chosen.wish.stages) kernel.fewest_stages = *chosen.wish.stages;
      return;
    }
  }
  kernel.plan = applicable(kernel.plan, machine, options);
  if (on_gpu && !kernel.plan.order && kernel.order.panel > 0) kernel.plan.order = kernel.order;
}

/// Each step leaves in the plan what it has done.
class Carrier {
 public:
  Carrier(Function& function, Kernel kernel, const Machine& machine, const CompileOptions& options)
      : function_(function), kernel_(std::move(kernel)), machine_(machine), options_(options) {}

  void run() {
    if (on_gpu_) {
      set_threads();
      swap();
      realign();
      shift();
    }
    split();
  }

 private:
  void note(std::string text) { function_.notes.push_back({kernel_.location, std::move(text)}); }

  void set_threads() {
    if (!plan_.threads || *plan_.threads == kernel_.threads) return;
    if (ignores_thread_count(kernel_)) kernel_.threads = *plan_.threads;
    plan_.threads = kernel_.threads;
  }

  void swap() {
    if (!cost::swaps_operands(plan_)) return;
    if (!can_swap_operands(kernel_)) return plan_.cover.clear();
    swap_operands(kernel_);
    note("the products' operands are swapped, so that their rows go in as columns");
  }

  void realign() {
    const BufferSet tensors =
        plan_.realign == true ? unaligned_tensors(function_, kernel_) : BufferSet{};
    plan_.realign = !tensors.empty();
    for (const Buffer& tensor : tensors) {
      function_.kernels.push_back(realign_rows(function_, kernel_, tensor));
      note(tensor->name + " is realigned: it is first copied to rows that start on 128 bytes");
    }
  }

  void shift() {
    // Some exponentials may then go to a polynomial, by their place in the tile.
    bool mixes = false;
    visit_exprs(kernel_.body, [&](const Expr& node) {
      mixes = mixes || (options_.fast_math && (node.op() == Op::Exp || node.op() == Op::Exp2));
    });
    const bool is_wanted = std::exchange(plan_.shift, false) == true && !mixes;
    for (int axis = 0; axis < 2 && is_wanted; ++axis) {
      const std::optional<TileAxis> tiles = tile_axis(function_, kernel_, axis);
      if (!tiles) continue;
      plan_.shift = true;
      const int blocks = plan_.cluster ? (*plan_.cluster)[axis] : 1;
      if (!tiles->may_overhang() && kernel_.grid[axis].as_int().value_or(1) % blocks == 0) continue;
      shift_last_tile(kernel_, axis, *tiles, blocks);
      note(fmt::format("the last tile along {} moves back, to end with the tensors", "xy"[axis]));
    }
  }

  void split() {
    const bool in_cluster = cost::merges_in_cluster(plan_);
    const int parts = std::exchange(plan_.split, 1).value_or(1);
    const int tail = plan_.tail.value_or(0);
    if (on_gpu_) std::tie(plan_.tail, plan_.cluster_merge) = std::pair(0, false);
    std::string obstacle;
    const std::optional<Sum> sum = parts > 1 ? find_sum(kernel_, &obstacle) : std::nullopt;
    if (!obstacle.empty()) note("the sum is not split, since " + obstacle);
    if (!sum) return function_.kernels.push_back(kernel_);
    plan_.split = parts;
    if (in_cluster) {
      plan_.cluster_merge = true;
      function_.kernels.push_back(split_sum_in_cluster(kernel_, *sum, parts));
      return function_.notes.push_back(
          {sum->loop.location(),
           fmt::format(
               "{} blocks of a cluster share the loop's sum, and the first adds their parts",
               parts)});
    }
    if (std::optional<Kernel> head = tail > 0 ? cut_off_head(kernel_, tail) : std::nullopt) {
      head->plan.tail = tail;
      function_.kernels.push_back(*head);
      note(fmt::format("only the last {} along {} are split, after the others have run", tail,
                       same(head->block[0], kernel_.block[0]) ? "y" : "x"));
    }
    auto [summing, merging] = split_sum(function_, kernel_, *sum, parts);
    if (on_gpu_) spread(merging, sum->tiles[0]);
    if (machine_.offers(Meaning::LaunchOrder)) merging.plan.early_launch = true;
    function_.kernels.insert(function_.kernels.end(), {summing, merging});
    function_.notes.push_back(
        {sum->loop.location(),
         fmt::format("{} blocks share the loop's sum, and a second kernel adds their parts",
                     parts)});
  }

  /// A block of the merge has a few elements for each thread.
  static void spread(Kernel& merging, const Buffer& sums) {
    constexpr int64_t kElements = 512;
    const Shape shape = static_shape(sums);
    int64_t rows = std::clamp<int64_t>(kElements * shape[0] / product(shape), 1, shape[0]);
    while (shape[0] % rows != 0) --rows;
    if (spread_rows(merging, shape[0], rows) && ignores_thread_count(merging))
      merging.threads = cost::kWarpgroup;
  }

  Function& function_;
  Kernel kernel_;
  const Machine& machine_;
  const CompileOptions& options_;
  Plan& plan_ = kernel_.plan;
  bool on_gpu_ = machine_.kind == MachineKind::Gpu;
};

}  // namespace

Function carry_out_plans(const Function& function, const Machine& machine,
                         const CompileOptions& options) {
  Function result = function;
  result.kernels.clear();
  for (Kernel kernel : function.kernels) {
    make_wish(function, kernel, machine, options);
    Carrier(result, kernel, machine, options).run();
  }
  return is_as_written(result) ? result : simplify(result);
}

Function as_written(Function function) {
  for (Kernel& kernel : function.kernels)
    kernel.plan = kernel.plan.with(
        {.split = 1, .tail = 0, .cluster_merge = false, .realign = false, .shift = false});
  return function;
}

bool is_as_written(const Function& planned) {
  return std::ranges::none_of(planned.kernels, [](const Kernel& kernel) {
    return kernel.is_auxiliary || kernel.plan.shift == true || kernel.plan.cluster_merge == true;
  });
}

}  // namespace smalti::plan
