// The constants of Hopper's estimate for a product. `python -m benchmarks.hopper fit` fits them to
// a sweep, and rewrites the numbers in this file.
#pragma once

namespace smalti::ops {

/// Times are in cycles, and a line is 128 bytes of one row along k.
struct HopperCoefficients {
  double launch = 3430;
  double second_launch = 1550;  ///< Of the kernel that merges a split's sums.
  double merged_in_cycle = 260;
  double split_cluster = 718;

  // The blocks of a cluster wait for each other: at the start, and in each step.
  double pair_start = 440;
  double cluster_start = 241;
  double lone_step = 4.96;
  double pair_step = 24.4;
  double four_step = 16.6;
  double eight_step = 31.9;

  double l2_share = 0.617;  ///< Both halves of L2 hold what both read.
  double memory_share = 0.954;

  // For each line of a tile.
  double product_slowdown = 1.15;  ///< The power limit lowers the tensor cores' clock.
  double three_stage_slowdown = 1.06;
  double operand_row = 0.635;
  double arriving_row = 1.08;
  double row_past_end = 17.4;
  double box = 32.9;
  double latency = 209;
  double miss_latency = 791;
  double shortening = 43;
  double lone_shortening = 129;

  // L2 is slower with rows that straddle its lines or sectors, and with those that few read.
  double whole_row = 1.23;
  double row_across_lines = 2.11;
  double row_across_sectors = 3.56;
  double narrow_box_slowdown = 1.34;
  double rare_row = 1.42;
  double few_readers = 2.41;
  double busy_exponent = 0.691;

  double stored_tile = 166;
  double stored_byte = 0.0364;
  double turned_slowdown = 1.65;
  double half_line_slowdown = 1.2;
  double short_piece_slowdown = 1.77;
};

}  // namespace smalti::ops
