// A kernel's work as a plan changes it, worked out from the counts without running the passes.
#pragma once

#include "cost/workload.h"

namespace smalti::cost {

/// How a cover starts whose product is computed as its transpose.
inline constexpr std::string_view kSwapped = "swapped ";

struct PlannedWork : KernelWork {
  double realigned_bytes = 0;  ///< That kernels before this one copy.
  double merged_bytes = 0;     ///< That a kernel after this one adds up.
  double result_bytes = 0;     ///< That this other kernel then stores.
  double sent_bytes = 0;       ///< That the first block of a cluster gets from the others.
  bool is_swapped = false;
};

bool swaps_operands(const Plan& plan);
/// Whether the plan asks for that, and its other fields allow it.
bool merges_in_cluster(const Plan& plan);
/// What the plan names for that product, after any `kSwapped`. A lone name stands for all.
std::string_view pinned_cover(const Plan& plan, size_t product);
/// The most stages that the program gives a loop.
int stages_of(const KernelWork& work);
/// The bytes that one trip of the loop copies to shared tiles for products, or 0.
double loaded_for_products(const KernelWork& work, const Section& section);
/// With the plan's stages, swapped operands, realigned rows, shifted tiles, clusters and split.
/// Where the plan has a tail, this is the tail's work.
PlannedWork under_plan(const KernelWork& work, const Plan& plan);
/// The work of the blocks before the plan's tail, if it has one.
std::optional<PlannedWork> head_under_plan(const KernelWork& work, const Plan& plan);

}  // namespace smalti::cost
