#include "plan/forecast.h"

#include <fmt/format.h>

#include <algorithm>

#include "cost/gpu_products.h"
#include "plan/rules.h"

namespace smalti::plan {
namespace {

using cost::Section;
using cost::Tile;
using cost::Transfer;

/// The most that the tiles of a scope take at once. With `hands_over`, a statement's result can
/// take the place of an operand that it uses last.
template <typename Size>
double peak(const std::vector<Tile>& tiles, Scope scope, bool hands_over, const Size& size_of) {
  double most = 0;
  for (const Tile& start : tiles) {
    double live = 0;
    for (const Tile& tile : tiles) {
      const bool is_live =
          tile.first <= start.first && start.first < tile.last + (hands_over ? 0 : 1);
      if (tile.buffer->scope == scope && is_live) live += size_of(tile);
    }
    most = std::max(most, live);
  }
  return most;
}

/// Whether a pipeline has a load that TMA can do, and that passes the test.
template <typename Test>
bool has_channel(const cost::KernelWork& work, const Test& test) {
  return std::ranges::any_of(work.sections, [&](const Section& section) {
    return section.stages > 0 && std::ranges::any_of(section.transfers, [&](const Transfer& each) {
             return each.route == cost::Route::Box && each.pitch_bytes % 16 == 0 && test(each);
           });
  });
}

class Forecast {
 public:
  Forecast(const cost::PlannedWork& work, const Plan& wish, const cost::Model& model)
      : work_(work), model_(model), machine_(model.machine()), result_{wish} {}

  Outcome run() {
    const bool may_widen = !plan_.threads && !work_.names_threads;
    plan_.threads = plan_.threads.value_or(work_.threads);
    count_registers();
    if (may_widen && wants_more_threads(*plan_.threads, footprint_)) {
      *plan_.threads *= 2;
      count_registers();
    }
    plan_.producer = plan_.producer != false && allows_producer(machine_, model_.options()) &&
                     !work_.schedules_itself &&
                     has_channel(work_, [](const Transfer&) { return true; }) &&
                     has_room_for_producer(machine_, *plan_.threads, footprint_);
    const bool overlays = place_tiles();
    plan_.persistent = plan_.persistent != false && *plan_.producer && !overlays &&
                       work_.longest < 1.01 && work_.sent_bytes == 0;
    plan_.overlap = plan_.overlap != false && can_overlap();
    if (!plan_.cluster || !can_cluster()) plan_.cluster = {1, 1};
    if (!plan_.order)
      plan_.order = {work_.longest > 1.01 ? BlockOrder::Kind::LongestFirst
                                          : BlockOrder::Kind::Grid};
    plan_.early_launch = launches_early(
        plan_, machine_, resident_blocks(machine_, *plan_.threads, *plan_.producer, footprint_));
    return std::move(result_);
  }

 private:
  void count_registers() {
    const cost::GpuProducts products(work_, plan_, model_);
    const auto spread = [&](const Tile& tile) { return products.registers_for(tile); };
    const auto own = [](const Tile& tile) { return std::ceil(tile.bytes / 4); };
    footprint_ = {.fragment_registers =
                      std::llround(peak(work_.tiles, Scope::Fragment, true, spread) +
                                   peak(work_.tiles, Scope::Local, true, own))};
    all_registers_ = 0;
    for (const Tile& tile : work_.tiles) {
      const int64_t count = tile.buffer->scope == Scope::Fragment ? std::llround(spread(tile)) : 0;
      footprint_.largest_fragment = std::max(footprint_.largest_fragment, count);
      all_registers_ += count;
    }
    double for_parts = 0;
    parts_bytes_ = 0;
    for (const Section& section : work_.sections) {
      for (const cost::Product& product : section.products) {
        const cost::Multiplier* unit = products.multiplier_for(product);
        if (unit != nullptr && products.goes_by_parts(product)) {
          const Gemm& gemm = product.gemm;
          const auto [rows, columns] = products.share_of(gemm, *unit);
          const double depth = real(cost::depth_of_parts(gemm));
          parts_bytes_ += 6 * depth * real(gemm.n());
          for_parts = std::max(for_parts, rows * (columns + 1.5 * depth) * products.groups(*unit));
        }
        if (unit == nullptr || !unit->is_async) continue;
        const double columns = std::min(products.share_of(product.gemm, *unit).second, 256.0);
        const int64_t count =
            std::llround(columns / 2) + (product.gemm.a.scope() == Scope::Shared ? 0 : 4);
        footprint_.product_registers = std::max(footprint_.product_registers, count);
      }
    }
    footprint_.fragment_registers += std::llround(for_parts / *plan_.threads);
  }

  /// With all its stages, which are live throughout the loop.
  Tile staged(Tile tile) const {
    const double bytes = tile.bytes = tile.is_detour ? 0 : tile.bytes;
    for (const Section& section : work_.sections) {
      for (const Transfer& transfer : section.transfers) {
        // Even rows that threads must load one element at a time have stages. Without cp.async,
        // those are registers.
        if (transfer.tile != tile.buffer || section.stages < 2 || !has_async_copies_) continue;
        tile.bytes = std::max(tile.bytes, bytes * section.stages);
        tile.first = std::min(tile.first, section.first);
        tile.last = std::max(tile.last, section.last);
      }
    }
    return tile;
  }

  /// Returns whether some tiles must share memory.
  bool place_tiles() {
    constexpr double kBarrierBytes = 128;
    std::vector<Tile> tiles;
    double bytes = 0;
    for (const Tile& tile : work_.tiles) {
      if (tile.buffer->scope == Scope::Shared) bytes += tiles.emplace_back(staged(tile)).bytes;
    }
    const double limit = real(machine_.shared_bytes_per_block);
    const double barriers = *plan_.producer ? kBarrierBytes : 0;
    const bool overlays = bytes + barriers > limit;
    if (overlays)
      bytes = peak(tiles, Scope::Shared, false, [](const Tile& each) { return each.bytes; });
    // Products go by parts only if those fit.
    footprint_.shared_bytes =
        static_cast<int64_t>(std::min(bytes + parts_bytes_, limit) + barriers);
    if (bytes > limit) {
      result_.obstacle =
          fmt::format("it needs {:.0f} KiB of shared memory, and the {} has {:.0f} KiB",
                      std::ceil(bytes / 1024), machine_.name, limit / 1024);
    } else if (*plan_.threads > machine_.threads_per_core) {
      result_.obstacle = fmt::format("it has {} threads, and a core of the {} holds {}",
                                     *plan_.threads, machine_.name, machine_.threads_per_core);
    }
    return overlays;
  }

  bool can_overlap() const {
    return *plan_.producer && footprint_.product_registers > 0 &&
           all_registers_ + cost::kWorkingRegisters <
               cost::consumer_registers(machine_, *plan_.threads, 1) &&
           std::ranges::any_of(work_.sections, [](const Section& section) {
             return section.stages > 1 && section.products.size() > 1;
           });
  }

  bool can_cluster() const {
    const auto [x, y] = *plan_.cluster;
    return x * y > 1 && *plan_.producer && allows_clusters(machine_) &&
           footprint_.product_registers > 0 && shares_loads_both_ways(work_) &&
           work_.grid_divisor[0] % x == 0 && work_.grid_divisor[1] % y == 0;
  }

  const cost::PlannedWork& work_;
  const cost::Model& model_;
  const Machine& machine_;
  bool has_async_copies_ = !machine_.has_back_end() || machine_.offers(Meaning::AsyncCopy);
  Outcome result_;
  Plan& plan_ = result_.plan;
  cost::Footprint& footprint_ = result_.footprint;
  int64_t all_registers_ = 0;
  double parts_bytes_ = 0;
};

}  // namespace

Outcome foresee(const cost::PlannedWork& work, const Plan& wish, const cost::Model& model) {
  return Forecast(work, wish, model).run();
}

bool shares_loads_both_ways(const cost::KernelWork& work) {
  const auto is_shared_along = [&](int axis) {
    // A plain product may also be one block wide.
    if (work.grid[axis] == 1) return work.freedom.can_swap;
    return has_channel(
        work, [&](const Transfer& transfer) { return transfer.sharers[axis] == work.grid[axis]; });
  };
  return work.grid[0] * work.grid[1] > 1 && is_shared_along(0) && is_shared_along(1);
}

}  // namespace smalti::plan
