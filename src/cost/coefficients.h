// The models' constants that no data sheet gives. Their values and meanings are in the `[model]`
// tables of machines/h100.toml and machines/xeon.toml, and any machine file may have its own.
#pragma once

#include "arch/machine.h"

// clang-format off
#define SMALTI_GPU_CONSTANTS(X) \
  X(launch_cycles) X(full_launch_cycles) X(second_launch_cycles) X(block_start_cycles) \
  X(block_turnover_cycles) X(producer_start_cycles) X(pair_start_cycles) X(cluster_start_cycles) \
  X(split_cluster_cycles) X(resource_power) X(chain_power) X(sharing_power) X(busy_share) \
  X(wave_blur_share) X(crowded_share) X(uneven_tail_waves) X(async_matrix_share) \
  X(warp_matrix_share) X(traffic_heat_cost) X(heating_cycles) X(lone_group_slowdown) \
  X(async_product_cycles) X(warp_product_cycles) X(register_operand_cycles) X(trip_cycles) \
  X(pair_trip_cycles) X(four_trip_cycles) X(eight_trip_cycles) X(barrier_cycles) \
  X(gather_barrier_cycles) X(shared_read_cycles) X(shared_fill_cycles) X(narrow_rows_share) \
  X(arithmetic_slots) X(dependent_issue_warps) X(conversion_slots) X(function_slots) \
  X(division_slots) X(mask_slots) X(gather_slots) X(access_slots) X(scatter_slots) \
  X(shuffle_cycles) X(fold_barrier_cycles) X(rotated_left_share) X(paired_left_share) \
  X(spill_cycles) X(spill_margin_registers) X(gather_registers) X(working_registers) \
  X(load_registers) X(latency_cycles) X(dram_latency_cycles) X(direct_latency_share) \
  X(cluster_latency_cycles) X(gather_latency_share) X(flight_bytes) X(flight_share) \
  X(held_late_trips) X(held_gather_trips) X(held_shared_trips) X(unaligned_load_cycles) \
  X(box_cycles) X(outside_line_cycles) X(core_bytes_per_cycle) X(l2_bytes_per_cycle) \
  X(request_bytes) X(across_lines_slowdown) X(across_sectors_slowdown) X(rare_row_cost) \
  X(few_readers) X(multicast_share) X(dram_share) X(dram_power) X(dram_run_bytes) X(l2_share) \
  X(kept_cost) X(store_slowdown) X(straddling_store_slowdown) X(unstaged_store_cost) \
  X(store_latency_cycles) X(swapped_store_slowdown) X(stored_byte_cycles) \
  X(merge_bytes_per_cycle) X(realign_share) X(cluster_merge_cycles) X(remote_bytes_per_cycle) \
  X(widening_slots) X(packed_slots) X(crowded_left_share) X(late_launch_cycles) \
  X(register_product_slots) X(register_trip_slots) X(own_left_share)

#define SMALTI_CPU_CONSTANTS(X) \
  X(launch_cycles) X(block_start_cycles) X(stream_power) X(memory_power) X(wave_blur_share) \
  X(straggler_blocks) X(vector_product_cost) X(tile_product_cost) X(product_load_cycles) \
  X(call_cycles) X(tile_call_cycles) X(sum_access_cycles) X(tile_sum_access_cycles) \
  X(far_sums_share) X(transpose_cycles) X(pack_cycles) X(l1_share) X(l2_share) X(miss_power) \
  X(l2_bytes_per_cycle) X(tile_l2_bytes_per_cycle) X(sweep_l2_bytes_per_cycle) \
  X(l3_bytes_per_cycle) X(spill_bytes_per_cycle) X(dram_bytes_per_cycle) X(run_cycles) \
  X(far_run_cycles) X(streams) X(lone_stream_cost) X(stream_window_bytes) X(followed_left_share) \
  X(stored_run_cycles) X(aliased_run_cycles) X(store_slowdown) X(prefetched_left_share) \
  X(reused_left_share) X(arithmetic_cycles) X(conversion_cycles) X(function_cycles) \
  X(division_cycles) X(mask_cycles) X(access_cycles) X(scatter_cycles) X(edge_cycles) \
  X(row_cycles) X(row_division_cycles) X(sweep_cycles) X(fold_cycles) X(fold_line_cycles)
// clang-format on

namespace smalti::cost {

#define SMALTI_FIELD(name) double name = 0;
struct GpuCoefficients {
  SMALTI_GPU_CONSTANTS(SMALTI_FIELD)
};
struct CpuCoefficients {
  SMALTI_CPU_CONSTANTS(SMALTI_FIELD)
};
#undef SMALTI_FIELD

/// Only those for the machine's kind are set.
struct Coefficients {
  GpuCoefficients gpu;
  CpuCoefficients cpu;
};

Coefficients coefficients_of(const Machine& machine);

}  // namespace smalti::cost
