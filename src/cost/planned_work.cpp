#include "cost/planned_work.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "passes/split_sums.h"

namespace smalti::cost {
namespace {

constexpr int64_t kLineBytes = 128;

bool lies_in(const Section& inner, const Section& outer) {
  return outer.first <= inner.first && inner.last <= outer.last && inner.last > 0;
}

template <typename Change>
void for_each_transfer(KernelWork& work, const Change& change) {
  for (Section& section : work.sections) std::ranges::for_each(section.transfers, change);
}

void set_stages(PlannedWork& work, int stages) {
  const int own = stages_of(work);
  for (Section& section : work.sections) {
    const bool is_pipeline = own > 0 ? section.stages > 0 : loaded_for_products(work, section) > 0;
    if (is_pipeline && stages != own) section.stages = stages;
  }
}

void swap_operands(PlannedWork& work) {
  work.is_swapped = true;
  for (Section& section : work.sections) {
    for (Product& product : section.products) {
      Gemm& gemm = product.gemm;
      std::swap(gemm.a, gemm.b);
      gemm.transpose_a = !std::exchange(gemm.transpose_b, !gemm.transpose_a);
      std::ranges::reverse(gemm.c.extents);
    }
  }
}

void realign(PlannedWork& work) {
  BufferMap<double> copied;
  for_each_transfer(work, [&](Transfer& transfer) {
    if (transfer.route != Route::Box || !work.freedom.unaligned.contains(transfer.tensor)) return;
    copied[transfer.tensor] = transfer.tensor_bytes;
    transfer.pitch_bytes = round_up(transfer.pitch_bytes, kLineBytes);
    transfer.is_cached = true;
  });
  for (const auto& [tensor, bytes] : copied) work.realigned_bytes += bytes;
}

void shift(PlannedWork& work, int axis, int blocks) {
  const int64_t before = std::exchange(work.grid[axis], round_up(work.grid[axis], int64_t{blocks}));
  work.grid_divisor[axis] *= blocks;
  for_each_transfer(work, [&](Transfer& transfer) {
    transfer.bytes /=
        1 - std::exchange(transfer.overhang[axis], 0) / real(std::max<int64_t>(before, 2));
    if (transfer.sharers[axis] == before) transfer.sharers[axis] = work.grid[axis];
  });
}

/// Each block has the longest part.
void share_loop(PlannedWork& work, int parts) {
  const Section loop = {.entries = work.sections[work.sum_section].entries,
                        .trips = work.sections[work.sum_section].trips,
                        .first = work.sections[work.sum_section].first,
                        .last = work.sections[work.sum_section].last};
  const double trips = loop.trips / std::max(loop.entries, 1e-9);
  const double share = std::ceil(trips / parts) / std::max(trips, 1.0);
  for (Section& section : work.sections) {
    if (!lies_in(section, loop)) continue;
    section.trips *= share;
    section.barriers *= share;
    if (section.first != loop.first) section.entries *= share;
    for (Product& product : section.products) product.count *= share;
    for (Sweep& sweep : section.sweeps) sweep.count *= share;
    for (Fold& fold : section.folds) fold.count *= share;
    for (Transfer& transfer : section.transfers) {
      transfer.count *= share;
      transfer.sharers[2] = 1;
    }
  }
  work.grid[2] *= parts;
}

/// The first block of each cluster holds the others' sums throughout.
void merge_in_cluster(PlannedWork& work, int parts) {
  static const Buffer inbox = make_tile("parts", kUInt8, Scope::Shared, {1});
  work.sent_bytes = (parts - 1) * work.freedom.sum_bytes;
  work.tiles.push_back({inbox, work.sent_bytes, 0, std::numeric_limits<int>::max() / 2});
}

/// Each block stores its sums in place of the results.
void merge_later(PlannedWork& work, int parts) {
  Transfer sums{.bytes = work.freedom.sum_bytes,
                .run_bytes = work.freedom.sum_row_bytes,
                .points = work.freedom.sum_bytes / 4,
                .count = 1,
                .pitch_bytes = kLineBytes,
                .writes = true,
                .is_cached = true};
  for (Section& section : work.sections) {
    for (const Transfer& transfer : section.transfers) {
      if (!transfer.writes) continue;
      sums.tensor = transfer.tensor;
      work.result_bytes += transfer.bytes * transfer.count * work.blocks() / parts;
    }
    std::erase_if(section.transfers, [](const Transfer& transfer) { return transfer.writes; });
  }
  work.merged_bytes = sums.tensor_bytes = sums.bytes * work.blocks();
  if (sums.tensor) work.sections[0].transfers.push_back(sums);
}

/// Keeps so many of the places along the axis that a tail is cut from.
void shorten(PlannedWork& work, int64_t places) {
  const int axis = tail_axis(work.grid[0], work.grid[1]);
  const int64_t before = std::exchange(work.grid[axis], places);
  work.grid_divisor[axis] = places;
  for_each_transfer(work, [&](Transfer& transfer) {
    if (transfer.sharers[axis] == before)
      transfer.sharers[axis] = places;
    else
      transfer.tensor_bytes *= real(places) / real(before);
  });
}

int64_t head_of(const PlannedWork& work, const Plan& plan) {
  const bool has_tail = plan.tail > 0 && plan.split > 1 && work.sum_section > 0;
  return has_tail ? std::max<int64_t>(std::max(work.grid[0], work.grid[1]) - *plan.tail, 0) : 0;
}

}  // namespace

bool swaps_operands(const Plan& plan) {
  return std::ranges::any_of(
      plan.cover, [](const std::string& name) { return (name + " ").starts_with(kSwapped); });
}

bool merges_in_cluster(const Plan& plan) {
  return plan.cluster_merge == true && plan.split > 1 && plan.split <= kLargestCluster &&
         plan.tail.value_or(0) == 0 && plan.cluster.value_or(std::array{1, 1}) == std::array{1, 1};
}

std::string_view pinned_cover(const Plan& plan, size_t product) {
  if (plan.cover.size() == 1) product = 0;
  if (product >= plan.cover.size()) return {};
  const std::string_view name = plan.cover[product];
  const bool is_swapped = (plan.cover[product] + " ").starts_with(kSwapped);
  return name.substr(is_swapped ? std::min(kSwapped.size(), name.size()) : 0);
}

int stages_of(const KernelWork& work) {
  return std::ranges::max_element(work.sections, {}, &Section::stages)->stages;
}

double loaded_for_products(const KernelWork& work, const Section& section) {
  const bool multiplies = std::ranges::any_of(work.sections, [&](const Section& inner) {
    return lies_in(inner, section) && !inner.products.empty();
  });
  double bytes = 0;
  for (const Transfer& transfer : section.transfers)
    bytes += transfer.route == Route::Box ? transfer.points * transfer.tensor->type.bytes() : 0;
  return multiplies && !work.schedules_itself ? bytes : 0;
}

PlannedWork under_plan(const KernelWork& work, const Plan& plan) {
  PlannedWork planned{work};
  if (plan.stages) set_stages(planned, *plan.stages);
  if (swaps_operands(plan) && work.freedom.can_swap) swap_operands(planned);
  if (plan.realign == true) realign(planned);
  for (int axis = 0; axis < 2 && plan.shift == true; ++axis) {
    if (work.freedom.can_shift[axis])
      shift(planned, axis, plan.cluster ? (*plan.cluster)[axis] : 1);
  }
  if (head_of(planned, plan) > 0) {
    shorten(planned, *plan.tail);
    planned.realigned_bytes = 0;
  }
  if (plan.split > 1 && work.sum_section > 0) {
    share_loop(planned, *plan.split);
    (merges_in_cluster(plan) ? merge_in_cluster : merge_later)(planned, *plan.split);
  }
  return planned;
}

std::optional<PlannedWork> head_under_plan(const KernelWork& work, const Plan& plan) {
  if (plan.tail.value_or(0) == 0) return std::nullopt;
  PlannedWork planned = under_plan(work, plan.with({.split = 1}));
  const int64_t places = head_of(planned, plan);
  if (places == 0) return std::nullopt;
  shorten(planned, places);
  return planned;
}

}  // namespace smalti::cost
