// The tiles that are worth ranking for a product on a GPU.
#pragma once

#include "ops/tiles.h"

namespace smalti::ops {

/// A few sizes that suit any GPU, for a block that multiplies its rows with so many `weights`. Each
/// has the stages that fit alone, and beside a second block. The first is the usual one.
std::vector<carver::Config> common_products(const Machine& machine, DataType type, int64_t depth,
                                            int weights = 1, bool shortens = false);
std::vector<carver::Config> common_products(const Machine& machine, const GpuMatmulKind& kind);

/// Those, and their splits where the result's tiles leave most cores idle.
std::vector<carver::Config> shortlist(const Machine& machine, const GpuMatmulKind& kind,
                                      const GpuProblem& problem);

/// Whether its sums fit its threads' registers.
bool has_room(const carver::Config& tiles, int weights, bool shortens);
/// How many fit in `room` bytes, beside a little for the stores.
int stages_in(int64_t room, const carver::Config& tiles, DataType type, int weights);
/// Among how many blocks to share each sum, to give every core one.
int parts_for(int64_t blocks, int64_t cores, int64_t k);

/// The columns that are multiplied at once. Short sums need registers beside the whole ones.
constexpr int64_t piece_width(int64_t columns, bool shortens) {
  return shortens && columns > 192 ? columns / 2 : columns;
}

}  // namespace smalti::ops
