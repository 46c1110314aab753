#include "plan/planner.h"

#include <algorithm>
#include <limits>

#include "passes/split_sums.h"
#include "plan/pins.h"
#include "plan/rules.h"

namespace smalti::plan {
namespace {

using Cluster = std::array<int, 2>;

constexpr std::array<Cluster, 7> kClusters{
    {{1, 2}, {2, 1}, {2, 2}, {1, 4}, {4, 1}, {2, 4}, {4, 2}}};
/// Each is a kernel to compile, so there are few.
constexpr std::array kSplits{2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32};

const Gemm* first_product(const cost::KernelWork& work) {
  for (const cost::Section& section : work.sections) {
    if (!section.products.empty()) return &section.products[0].gemm;
  }
  return nullptr;
}

class Proposer {
 public:
  Proposer(const cost::KernelWork& work, const cost::Model& model)
      : work_(work),
        model_(model),
        machine_(model.machine()),
        pins_(applicable(work.pins, machine_, model.options())) {}

  std::vector<Plan> run() const {
    std::vector<Plan> plans{pins_};
    if (!pins_.stages) plans[0].stages = stages();
    plans = with_options(plans, &Proposer::covers);
    plans = with_options(plans, &Proposer::alignments);
    plans = with_options(plans, &Proposer::clusters);
    return with_options(plans, &Proposer::splits);
  }

 private:
  using Options = void (Proposer::*)(Plan, std::vector<Plan>&) const;

  std::vector<Plan> with_options(const std::vector<Plan>& plans, Options options) const {
    std::vector<Plan> more;
    for (const Plan& plan : plans) (this->*options)(plan, more);
    return more;
  }

  /// Loops that load tiles and multiply them gain from a pipeline whether or not the program asks
  /// for one. They get up to three stages, if two blocks still fit side by side.
  int stages() const {
    if (const int own = cost::stages_of(work_); own > 0) return own;
    double room = real(machine_.memory("shared").bytes) / 2 - cost::kReservedSharedBytes;
    for (const cost::Tile& tile : work_.tiles)
      room -= tile.buffer->scope == Scope::Shared && !tile.is_detour ? tile.bytes : 0;
    double bytes = 0;
    for (const cost::Section& section : work_.sections)
      bytes += section.trips > section.entries ? loaded_for_products(work_, section) : 0;
    return bytes == 0 || bytes > room ? 0 : 1 + static_cast<int>(std::min(room / bytes, 2.0));
  }

  void covers(Plan plan, std::vector<Plan>& out) const {
    out.push_back(plan);
    if (!pins_.cover.empty() || !work_.freedom.can_swap || gemm_->m() % 8 != 0 ||
        gemm_->n() % 64 != 0 || !allows_swapping(machine_, model_.options()))
      return;
    // Of wider elements, wgmma reads b only along k, and a from registers in any order.
    const DataType type = gemm_->a.type();
    const bool turns_b = type == kFloat32 && model_.options().fast_math && !gemm_->transpose_b &&
                         !gemm_->transpose_a;
    if (!turns_b && (type.bits != 16 || gemm_->m() % 64 == 0)) return;
    plan.cover = {"swapped"};
    out.push_back(plan);
  }

  void alignments(Plan plan, std::vector<Plan>& out) const {
    plan.realign = pins_.realign.value_or(false);
    out.push_back(plan);
    if (pins_.realign || work_.is_guess || work_.freedom.unaligned.empty()) return;
    plan.realign = true;
    out.push_back(plan);
  }

  /// Also what goes with a producer: the order of the blocks, and the place of the last tiles.
  void clusters(Plan plan, std::vector<Plan>& out) const {
    const cost::PlannedWork planned = cost::under_plan(work_, plan);
    const Outcome outcome = foresee(planned, plan, model_);
    const bool has_producer = *outcome.plan.producer;
    const bool shares = has_producer && work_.longest < 1.01 && shares_loads_both_ways(planned);
    if (!plan.order && work_.order.panel > 0) plan.order = work_.order;
    // Where rows and columns of blocks both share loads, a wave that is about square reuses L2
    // best.
    if (!plan.order && shares && work_.grid[0] > 1 && work_.grid[1] > 1) {
      const int64_t rows = gemm_ != nullptr ? gemm_->m() : 128;
      plan.order = {BlockOrder::Kind::Compact,
                    static_cast<int>(std::clamp<int64_t>(2048 / rows, 1, 256))};
    }
    const auto add = [&](const Cluster& cluster) {
      const bool is_even =
          work_.grid_divisor[0] % cluster[0] == 0 && work_.grid_divisor[1] % cluster[1] == 0;
      plan.cluster = cluster;
      plan.shift = pins_.shift.value_or(has_producer && (work_.freedom.overhangs || !is_even));
      out.push_back(plan);
    };
    add(pins_.cluster.value_or(Cluster{1, 1}));
    if (pins_.cluster || pins_.cluster_merge == true || !shares || !allows_clusters(machine_) ||
        outcome.footprint.product_registers == 0)
      return;
    for (const Cluster& cluster : kClusters) {
      if (can_fill(cluster, 0) && can_fill(cluster, 1) && !idles_cores(cluster)) add(cluster);
    }
  }

  /// Clusters of eight leave a tenth of the cores out, which every wave after the first pays for.
  bool idles_cores(const Cluster& cluster) const {
    return cluster[0] * cluster[1] > 4 &&
           work_.grid[0] * work_.grid[1] * work_.grid[2] > machine_.cores;
  }

  /// Whether most blocks of the cluster have work of their own. Of unknown sizes, only a grid that
  /// is always even is sure to fill a pair.
  bool can_fill(const Cluster& cluster, int axis) const {
    const int blocks = cluster[axis];
    if (work_.is_guess && cluster[0] * cluster[1] > 2) return false;
    if (work_.grid_divisor[axis] % blocks == 0) return true;
    return !work_.is_guess && pins_.shift != false && work_.freedom.can_shift[axis] &&
           2 * work_.grid[axis] > blocks;
  }

  /// Of all blocks where cores would be idle, and else of those that would make a short last wave.
  void splits(Plan plan, std::vector<Plan>& out) const {
    plan.split = pins_.split.value_or(pins_.tail > 0 || pins_.cluster_merge == true ? 2 : 1);
    plan.tail = pins_.tail.value_or(0);
    offer_merges(plan, out);
    if (pins_.split || work_.is_guess || work_.sum_section == 0) return;
    const auto [x, y] = *plan.cluster;
    const int64_t columns = round_up(work_.grid[0], int64_t{x});
    const int64_t rows = round_up(work_.grid[1], int64_t{y});
    const int64_t cores = cost::cores_for_clusters(machine_.cores, x * y);
    const int64_t length = std::max(columns, rows);
    const int64_t across = std::min(columns, rows) * work_.grid[2];
    if (!pins_.tail && pins_.cluster_merge != true && length * across > cores &&
        work_.longest < 1.01) {
      const int64_t unit = (*plan.cluster)[tail_axis(columns, rows)];
      const int64_t head = length * across / cores * cores / across / unit * unit;
      plan.tail = static_cast<int>(length - head) % static_cast<int>(length);
    }
    offer_parts(plan, real(cores / (across * (plan.tail > 0 ? *plan.tail : length))), out);
  }

  /// The most parts that each get a core, and about half as many.
  void offer_parts(Plan plan, double most, std::vector<Plan>& out) const {
    constexpr double kFewestTrips = 2;
    const cost::Section& loop = work_.sections[work_.sum_section];
    const double trips = loop.trips / std::max(loop.entries, 1e-9);
    most = std::min(most, trips / kFewestTrips);
    int offered = 0;
    for (auto parts = kSplits.rbegin(); parts != kSplits.rend() && offered < 2; ++parts) {
      if (*parts > most || std::ceil(trips / *parts) * (*parts - 1) >= trips) continue;
      plan.split = *parts;
      offer_merges(plan, out);
      most = *parts * 0.6;
      ++offered;
    }
  }

  /// By a second kernel, and in a cluster if one block can soon take in the other's sums.
  void offer_merges(Plan plan, std::vector<Plan>& out) const {
    constexpr double kMostSentBytes = 64 << 10;
    plan.cluster_merge = pins_.cluster_merge.value_or(false);
    if (out.empty() || plan.cluster_merge == false || cost::merges_in_cluster(plan))
      out.push_back(plan);
    plan.cluster_merge = true;
    if (!pins_.cluster_merge && machine_.offers(Meaning::MoveRemote) &&
        cost::merges_in_cluster(plan) &&
        (*plan.split - 1) * work_.freedom.sum_bytes <= kMostSentBytes)
      out.push_back(plan);
  }

  const cost::KernelWork& work_;
  const cost::Model& model_;
  const Machine& machine_;
  Plan pins_;
  const Gemm* gemm_ = first_product(work_);
};

/// A plan's seconds, and the margin by which it must win. More kernels also cost the host a launch
/// and a workspace, and the model is closest on products.
double cost_of(const Choice& choice, const Plan& plain) {
  const Plan& wish = choice.wish;
  if (!choice.estimate.obstacle.empty()) return std::numeric_limits<double>::infinity();
  const double seconds = choice.estimate.seconds * (wish.cover != plain.cover ? 1.02 : 1);
  if (wish.split == plain.split && wish.realign == plain.realign) return seconds;
  const double margin = !choice.estimate.uses_matrix_units ? 1.5 : wish.tail > 0 ? 1.05 : 1.02;
  const bool has_one_kernel = wish.cluster_merge == true && wish.realign == plain.realign;
  return (seconds + (has_one_kernel ? 0 : kHostSeconds)) * margin;
}

}  // namespace

std::vector<Plan> propose(const cost::KernelWork& work, const cost::Model& model) {
  if (model.machine().kind == MachineKind::Gpu) return Proposer(work, model).run();
  return {applicable(work.pins, model.machine(), model.options())};
}

Choice price(const cost::KernelWork& work, const Plan& wish, const cost::Model& model) {
  const cost::PlannedWork planned = cost::under_plan(work, wish);
  if (model.machine().kind != MachineKind::Gpu)
    return {wish, {wish}, cost::predict_on_cpu(planned, model)};
  Choice choice{wish};
  const auto add = [&](const cost::PlannedWork& part) {
    choice.outcome = foresee(part, wish, model);
    const auto& [plan, footprint, obstacle] = choice.outcome;
    cost::Estimate estimate;
    if (obstacle.empty()) estimate = cost::predict_on_gpu(part, plan, footprint, model);
    estimate.obstacle = obstacle;
    choice.estimate.add(estimate);
  };
  add(planned);
  if (const auto head = cost::head_under_plan(work, wish)) add(*head);
  return choice;
}

Choice choose(const cost::KernelWork& work, const cost::Model& model) {
  const std::vector<Plan> plans = propose(work, model);
  std::optional<Choice> best;
  for (const Plan& wish : plans) {
    Choice choice = price(work, wish, model);
    choice.cost = cost_of(choice, plans[0]);
    if (!best || choice.cost < best->cost) best = std::move(choice);
  }
  return *best;
}

Plan with_more_stages(const cost::KernelWork& work, const Choice& chosen,
                      const cost::Model& model) {
  constexpr int kMostStages = 8;
  constexpr double kLeastGain = 1.03;
  constexpr int64_t kUnforeseenBytes = 8 << 10;
  Plan best = chosen.wish;
  const Machine& machine = model.machine();
  const int own = best.stages.value_or(0);
  if (work.pins.stages || own == 0 || work.schedules_itself || !chosen.estimate.obstacle.empty() ||
      !machine.offers(Meaning::AsyncCopy))
    return best;
  int64_t resident = chosen.estimate.blocks_per_core;
  if (!work.is_guess)
    resident = std::min(resident, ceil_div(chosen.estimate.blocks, int64_t{machine.cores}));
  double trips = 0;
  for (const cost::Section& section : work.sections) {
    if (section.stages > 0) trips = std::max(trips, section.trips / *best.split);
  }
  double seconds = chosen.estimate.seconds;
  for (Plan wish = best; ++*wish.stages <= std::min<double>(kMostStages, trips);) {
    const Choice deeper = price(work, wish, model);
    const int64_t bytes = deeper.outcome.footprint.shared_bytes + kUnforeseenBytes;
    if (bytes > machine.shared_bytes_per_block || cost::blocks_by_memory(machine, bytes) < resident)
      break;
    if (deeper.estimate.seconds * kLeastGain < seconds)
      std::tie(best, seconds) = std::pair(wish, deeper.estimate.seconds);
  }
  return best;
}

cost::Estimate predict(const cost::Workload& workload, const cost::Model& model) {
  cost::Estimate total;
  for (const cost::KernelWork& work : workload.kernels) total.add(choose(work, model).estimate);
  return total;
}

}  // namespace smalti::plan
