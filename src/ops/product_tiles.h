// The tiles that are worth ranking for a product on a GPU.
#pragma once

#include "ops/tiles.h"

namespace smalti::ops {

/// A few sizes that suit any GPU, for a block that multiplies its rows with so many `weights`. Each
/// has the stages that fit alone, and beside a second block. The first is the usual one.
std::vector<carver::Config> common_products(const Machine& machine, DataType type, int64_t depth,
                                            int weights = 1, bool shortens = false);
std::vector<carver::Config> common_products(const Machine& machine, const GpuMatmulKind& kind);

/// The tiles and splits that leave the cores least idle at these sizes.
/// `straddles` says that an operand's rows do not all start on a cache line.
std::vector<carver::Config> shortlist(const Machine& machine, const GpuMatmulKind& kind, int64_t m,
                                      int64_t n, int64_t k, bool straddles);

/// The axis of the grid along which blocks can pair up and share the most, or -1.
int paired_axis(const carver::Config& tiles, const GpuMatmulKind& kind, int64_t m, int64_t n);

/// The columns that are multiplied at once. Short sums need registers beside the whole ones.
constexpr int64_t piece_width(int64_t columns, bool shortens) {
  return shortens && columns > 192 ? columns / 2 : columns;
}

}  // namespace smalti::ops
