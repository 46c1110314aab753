// The search has two stages. Every binding of the grid's axes to the mesh's sides, with every
// bundle, order of waves and set of kept loads that fits, gets a quick estimate. The model then
// predicts the best of those.
#include "mesh/plan/planner.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <mutex>
#include <numeric>

#include "ir/printer.h"
#include "mesh/plan/tensors.h"
#include "mesh/simulate/simulator.h"

namespace smalti::mesh {
namespace {

constexpr size_t kShortlist =
    96;  ///< Mappings that are predicted, besides 8 for each one asked for.
constexpr size_t kPerBinding = 4;  ///< Of those, how many may share a binding.
constexpr size_t kMostEstimates = 120'000;
constexpr int64_t kLargestBundle = 64;  ///< On one axis.

struct Search {
  std::shared_ptr<const Dataflow> flow;
  Model model;
};

struct Candidate {
  double estimate = 0;
  const Search* search = nullptr;
  Mapping mapping;
};

void keep_best(std::vector<Candidate>& candidates, size_t count) {
  std::ranges::stable_sort(candidates, {}, &Candidate::estimate);
  if (candidates.size() > count) candidates.resize(count);
}

/// The ways to use a side of `length` cores: for one axis or for two.
std::vector<Side> sides_of(const Dataflow& flow, int length) {
  std::vector<Side> found{Side{}};
  const auto most = [&](int axis, int room) {
    return static_cast<int>(std::min<int64_t>(room, flow.axes[axis].extent));
  };
  const auto is_useful = [&](int axis, int size, int room) {
    // Fewer cores are worth a look if they divide the work or the side, or take no more waves.
    const int64_t extent = flow.axes[axis].extent;
    return size == most(axis, room) || room % size == 0 || extent % size == 0 ||
           (2 * size > room && ceil_div(extent, size) < ceil_div(extent, size - 1));
  };
  for (int first = 0; first < std::ssize(flow.axes); ++first) {
    for (int size = 2; size <= most(first, length); ++size) {
      if (!is_useful(first, size, length)) continue;
      found.push_back({{{first, size}, {}}});
      for (int second = 0; second < std::ssize(flow.axes); ++second) {
        const int rest = most(second, length / size);
        if (second != first && rest > 1) found.push_back({{{first, size}, {second, rest}}});
      }
    }
  }
  return found;
}

class KernelPlanner {
 public:
  KernelPlanner(const std::shared_ptr<const Setting>& setting, const StagedKernel& staged,
                LinkLoads& links)
      : mesh_(setting->mesh()), links_(links) {
    const Dataflow& whole = *add(analyse(setting, staged)).flow;
    if (whole.axes.size() > 1) add(analyse(setting, staged, true));
    int64_t blocks = 1;
    for (const Axis& axis : whole.axes) blocks *= axis.extent;
    if (whole.uneven >= 0 || blocks >= 2 * int64_t{setting->machine.cores}) return;
    std::set<int64_t> ways{
        2, 3, 4, 5, 6, 8, 16, 32, mesh_.column_count(), mesh_.row_count(), setting->machine.cores};
    for (const int64_t count : ways) {
      if (count < 2 || count > setting->machine.cores) continue;
      if (auto split = split_reduction(staged, count, setting->fast_math))
        add(analyse(setting, std::move(*split)));
    }
  }

  std::vector<KernelPlan> best(size_t count, Family family) {
    std::vector<KernelPlan> plans;
    // A prediction visits every link, so a large mesh gets fewer.
    const size_t thinning = std::clamp(mesh_.link_count() / 20'000, 1, 4);
    // The fixed dataflows are searched on their own too, so that the result never loses to one.
    for (const Family each :
         {Family::Any, Family::NoReuse, Family::Multicast1D, Family::Multicast2D}) {
      if (family != Family::Any && each != family) continue;
      const size_t length = (each == Family::Any ? kShortlist : kShortlist / 4) / thinning +
                            (each == family ? 8 * (count - 1) : 0);
      for (Candidate& candidate : shortlist(each, length)) {
        std::optional<KernelPlan> better;
        for (const bool spread : {false, true}) {
          candidate.mapping.spread_senders = spread;
          const Placement placement(*candidate.search->flow, candidate.mapping);
          const bool multicasts = std::ranges::any_of(
              placement.routes, [](const Route& route) { return route.group_size() > 1; });
          if (spread && (each != Family::Any || !multicasts)) continue;
          const Prediction prediction = candidate.search->model.predict(placement);
          if (!better || prediction.cycles < better->prediction.cycles)
            better = {candidate.search->flow, placement, prediction};
        }
        plans.push_back(std::move(*better));
      }
    }
    if (plans.empty()) refuse(family);
    // Plans that the model cannot tell apart are mirror images, or differ in idle cores.
    const auto figures = [](const KernelPlan& plan) {
      return std::pair(std::llround(plan.prediction.cycles),
                       std::llround(plan.prediction.dram_bytes));
    };
    std::ranges::stable_sort(plans, {}, figures);
    std::vector<KernelPlan> distinct;
    for (KernelPlan& plan : plans) {
      if (distinct.empty() || figures(distinct.back()) != figures(plan))
        distinct.push_back(std::move(plan));
      if (distinct.size() == count) break;
    }
    return distinct;
  }

 private:
  struct Binding {
    double least = 0;  ///< No mapping with it computes for less.
    const Search* search = nullptr;
    std::array<Side, 2> sides;
  };

  const Search& add(Dataflow flow) {
    const auto shared = std::make_shared<const Dataflow>(std::move(flow));
    return searches_.emplace_back(Search{shared, Model(*shared, links_)});
  }

  [[noreturn]] void refuse(Family family) const {
    const Dataflow& flow = *searches_.front().flow;
    const Placement least(flow, {.depth = 1});
    if (least.scratchpad_bytes <= mesh_.core.scratchpad_bytes) {
      throw CompileError(flow.kernel.location,
                         fmt::format("the grid has no {} along which blocks share a load",
                                     family == Family::Multicast1D ? "axis" : "two axes"),
                         "Plan it with another dataflow.");
    }
    std::pair<int64_t, Buffer> largest;
    for (const auto& [tile, facts] : flow.tiles) largest = std::max(largest, {facts.bytes, tile});
    for (const Transfer& transfer : flow.transfers)
      largest = std::max(largest, {transfer.tile_bytes, transfer.tile});
    throw CompileError(
        largest.second->location ? largest.second->location : flow.kernel.location,
        fmt::format("a block needs {} KiB, and the scratchpad of a core of {} has {} KiB",
                    ceil_div(least.scratchpad_bytes, 1024), flow.setting->machine.name,
                    mesh_.core.scratchpad_bytes / 1024),
        fmt::format("{} takes {} KiB. Use smaller tiles.", largest.second->name,
                    ceil_div(largest.first, 1024)));
  }

  static bool is_shared_along(const Dataflow& flow, size_t axis) {
    return std::ranges::any_of(flow.transfers,
                               [&](const Transfer& each) { return !has_axis(each.axes, axis); });
  }

  static bool belongs(const Dataflow& flow, const std::array<Side, 2>& sides, Family family) {
    if (family == Family::Any) return true;
    if (flow.split >= 0 || family == Family::NoReuse) return flow.split < 0;
    const Digit& across = sides[0][0];
    const Digit& down = sides[1][0];
    if (sides[0][1].size > 1 || sides[1][1].size > 1 || across.size * down.size == 1) return false;
    const auto shares = [&](const Digit& digit) {
      return digit.size > 1 && is_shared_along(flow, digit.axis);
    };
    if (family == Family::Multicast2D) {
      return across.size > 1 && down.size > 1 && across.axis != down.axis &&
             (shares(across) || shares(down));
    }
    return (across.size == 1 || down.size == 1 || across.axis == down.axis) &&
           (shares(across) || shares(down));
  }

  std::vector<Binding> bindings(Family family) const {
    std::vector<Binding> found;
    for (const Search& search : searches_) {
      const Dataflow& flow = *search.flow;
      const std::vector<Side> downs = sides_of(flow, mesh_.row_count());
      for (const Side& across : sides_of(flow, mesh_.column_count())) {
        for (const Side& down : downs) {
          if (!belongs(flow, {across, down}, family)) continue;
          PerAxis cores;
          cores.fill(1);
          for (const Digit& digit : {across[0], across[1], down[0], down[1]})
            cores[digit.axis] *= digit.size;
          if (flow.split >= 0 && cores[flow.split] != flow.axes[flow.split].extent) continue;
          double least = std::max(search.model.block_cycles(), 1.);
          bool idle = false;
          for (size_t axis = 0; axis < flow.axes.size(); ++axis) {
            least *= static_cast<double>(ceil_div(flow.axes[axis].extent, cores[axis]));
            idle = idle || cores[axis] >= 2 * flow.axes[axis].extent;
          }
          if (!idle) found.push_back({least, &search, {across, down}});
        }
      }
    }
    std::ranges::stable_sort(found, {}, &Binding::least);
    return found;
  }

  std::vector<Candidate> shortlist(Family family, size_t length) {
    std::vector<Candidate> list;
    double threshold = std::numeric_limits<double>::infinity();
    estimates_ = 0;
    for (const Binding& binding : bindings(family)) {
      if (binding.least > threshold || estimates_ > kMostEstimates) break;
      std::vector<Candidate> own;
      for (int depth = 2; depth > 0 && own.empty(); --depth) {
        Mapping mapping{
            .sides = binding.sides, .multicast = family != Family::NoReuse, .depth = depth};
        try_bundles(*binding.search, mapping, 0, family, own);
      }
      keep_best(own, family == Family::Any ? kPerBinding : length / 3);
      list.insert(list.end(), own.begin(), own.end());
      if (list.size() < 2 * length) continue;
      keep_best(list, length);
      threshold = list.back().estimate;
    }
    keep_best(list, length);
    return list;
  }

  bool offer(const Search& search, const Placement& placement, std::vector<Candidate>& out) {
    ++estimates_;
    if (placement.scratchpad_bytes > mesh_.core.scratchpad_bytes) return false;
    out.push_back({search.model.estimate(placement), &search, placement});
    return true;
  }

  /// Tries the bundles of `axis` and those after it. False if even the smallest does not fit.
  bool try_bundles(const Search& search, Mapping mapping, size_t axis, Family family,
                   std::vector<Candidate>& out) {
    const Dataflow& flow = *search.flow;
    if (axis == flow.axes.size()) {
      const Placement placement(flow, mapping);
      if (!offer(search, placement, out)) return false;
      if (family == Family::Any) try_keeping(search, placement, out);
      return true;
    }
    if (!try_bundles(search, mapping, axis + 1, family, out)) return false;
    if (family == Family::NoReuse || has_axis(flow.unbundled, axis) || !is_shared_along(flow, axis))
      return true;
    int64_t cores = 1;
    for (const Side& side : mapping.sides) {
      for (const Digit& digit : side)
        cores *= digit.axis == static_cast<int>(axis) ? digit.size : 1;
    }
    const int64_t blocks = ceil_div(flow.axes[axis].extent, cores);
    for (int64_t size = 2; size <= std::min(blocks, kLargestBundle); ++size) {
      if (ceil_div(blocks, size) == ceil_div(blocks, size - 1)) continue;
      mapping.bundle[axis] = size;
      if (!try_bundles(search, mapping, axis + 1, family, out)) break;
    }
    return true;
  }

  /// For each axis that may be the innermost, keeps more and more of the loads that its waves
  /// share, the smallest first.
  void try_keeping(const Search& search, const Placement& base, std::vector<Candidate>& out) {
    const Dataflow& flow = *search.flow;
    for (const int axis : base.order) {
      std::vector<std::pair<int64_t, size_t>> loads;
      for (size_t index = 0; index < std::min<size_t>(flow.transfers.size(), 64); ++index) {
        const Transfer& transfer = flow.transfers[index];
        if (transfer.trips == 0 || has_axis(transfer.axes, axis)) continue;
        loads.emplace_back(transfer.trips * base.routes[index].parts * transfer.tile_bytes, index);
      }
      std::ranges::sort(loads);
      Mapping mapping = base;
      mapping.innermost = axis;
      for (const auto& [bytes, index] : loads) {
        mapping.kept |= uint64_t{1} << index;
        if (bytes > mesh_.core.scratchpad_bytes || !offer(search, Placement(flow, mapping), out))
          break;
      }
    }
  }

  const Mesh& mesh_;
  LinkLoads& links_;
  std::deque<Search> searches_;
  size_t estimates_ = 0;
};

ExprMap<Expr> values_of(const Function& function, const std::map<std::string, int64_t>& sizes) {
  ExprMap<Expr> values;
  std::vector<std::string> names;
  for (const Expr& scalar : function.scalars()) {
    if (scalar.type().is_float()) continue;
    names.push_back(scalar->name);
    if (sizes.contains(scalar->name))
      values[scalar] = int_constant(scalar.type(), sizes.at(scalar->name));
  }
  for (const auto& [name, value] : sizes) {
    if (std::ranges::find(names, name) != names.end()) continue;
    throw CompileError(
        function.location,
        fmt::format("{} has no size or integer parameter called '{}'", function.name, name),
        names.empty() ? "" : fmt::format("It has: {}.", fmt::join(names, ", ")));
  }
  return values;
}

std::vector<Plan> plan_for(const std::shared_ptr<Setting>& setting, const PlanOptions& options) {
  const size_t count = options.topk;
  std::vector<StagedKernel> kernels;
  for (const Kernel& kernel : setting->function.kernels) {
    if (auto staged = stage_kernel(*setting, kernel)) kernels.push_back(std::move(*staged));
  }
  give_examples(*setting, options.examples);
  lay_out_tensors(*setting, kernels, options.block_floats);
  LinkLoads links(setting->mesh());
  std::vector<Plan> plans{{setting}};
  for (const StagedKernel& staged : kernels) {
    KernelPlanner planner(setting, staged, links);
    std::vector<Plan> longer;
    for (const KernelPlan& next : planner.best(count, options.family)) {
      for (const Plan& plan : plans) longer.emplace_back(plan).kernels.push_back(next);
    }
    std::ranges::stable_sort(longer, {}, [](const Plan& plan) { return plan.prediction().cycles; });
    longer.resize(std::min(longer.size(), count));
    plans = std::move(longer);
  }
  return plans;
}

class MeshExecutable final : public Executable {
 public:
  explicit MeshExecutable(Setting setting) : setting_(std::move(setting)) {
    const auto is_float = [](const Expr& scalar) { return scalar.type().is_float(); };
    if (std::ranges::all_of(setting_.function.scalars(), is_float)) plan_of({});
  }

  void run(const Call& call) const override {
    ExprMap<Expr> values;
    const std::vector<Expr> scalars = setting_.function.scalars();
    for (size_t i = 0; i < scalars.size(); ++i) {
      if (!scalars[i].type().is_float()) values[scalars[i]] = constant(call.scalars[i]);
    }
    simulate(plan_of(values).programs(), &call);
  }

  std::string source() const override {
    const std::lock_guard lock(mutex_);
    return latest_ ? to_string(latest_->programs()) : smalti::to_string(setting_.function);
  }

  std::vector<Note> notes() const override {
    const std::lock_guard lock(mutex_);
    if (latest_) return latest_->notes();
    return {{setting_.function.location, "each call is planned for its own sizes"}};
  }

 private:
  Plan plan_of(const ExprMap<Expr>& values) const {
    const std::lock_guard lock(mutex_);
    const auto agree = [](const auto& a, const auto& b) { return same(a.second, b.second); };
    if (!latest_ || !std::ranges::equal(latest_->setting->values, values, agree)) {
      const auto setting = std::make_shared<Setting>(setting_);
      setting->values = values;
      latest_ = plan_for(setting, {}).front();
    }
    return *latest_;
  }

  Setting setting_;
  mutable std::mutex mutex_;
  mutable std::optional<Plan> latest_;
};

}  // namespace

Prediction Plan::prediction() const {
  Prediction total;
  for (const KernelPlan& kernel : kernels) {
    total.cycles += kernel.prediction.cycles;
    total.dram_bytes += kernel.prediction.dram_bytes;
    total.compute_cycles += kernel.prediction.compute_cycles;
  }
  return total;
}

std::vector<Program> Plan::programs() const {
  std::vector<Program> result;
  for (const KernelPlan& kernel : kernels)
    result.push_back(build_program(kernel.flow, kernel.placement));
  return result;
}

std::vector<Note> Plan::notes() const {
  std::vector<Note> result = setting->function.notes;
  for (const Table& table : setting->tables) {
    result.push_back(
        {table.tensor->location,
         table.tensor->name + " is a table that every core holds" +
             (table.guessed ? "; with no example, the times take it to be all ones" : "")});
  }
  for (const KernelPlan& kernel : kernels) {
    std::ranges::move(describe(*kernel.flow, kernel.placement), std::back_inserter(result));
    const std::optional<CompileError>& obstacle = kernel.flow->obstacle;
    if (obstacle) result.push_back({obstacle->location(), obstacle->cause()});
  }
  return result;
}

void Plan::check(const Call& call) const {
  const std::vector<Expr> scalars = setting->function.scalars();
  for (size_t i = 0; i < scalars.size(); ++i) {
    const auto planned = setting->values.find(scalars[i]);
    if (planned == setting->values.end() || planned->second.is_int(call.scalars[i].as_int()))
      continue;
    throw ArgumentError(fmt::format("{}: {} is {}, and the plan was made for {}",
                                    setting->function.name, scalars[i]->name,
                                    call.scalars[i].as_int(), smalti::to_string(planned->second)));
  }
}

std::vector<Plan> plan(const Function& function, const Machine& machine,
                       const PlanOptions& options) {
  if (machine.kind != MachineKind::Mesh) {
    throw CompileError(
        {}, machine.name + " is not a mesh",
        "Name \"mesh:wormhole\" or \"mesh:blackhole\", or load a file whose kind is \"mesh\".");
  }
  const Setting setting{function, machine, values_of(function, options.sizes), options.fast_math,
                        options.fidelity};
  return plan_for(std::make_shared<Setting>(setting), options);
}

std::unique_ptr<Executable> compile(const Function& function, const Machine& machine,
                                    bool fast_math) {
  return std::make_unique<MeshExecutable>(Setting{function, machine, {}, fast_math});
}

}  // namespace smalti::mesh
