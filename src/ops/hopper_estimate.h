// The time of the operator's product on Hopper, for types of 8 and 16 bits.
#pragma once

#include "ops/hopper_coefficients.h"
#include "ops/tiles.h"

namespace smalti::ops {

/// Where two warpgroups share three slabs of rows, each takes half of the columns.
constexpr bool splits_columns(int64_t rows, int threads) {
  return rows % 64 == 0 && rows / 64 % (threads / 128) != 0;
}

/// The blocks of one part of the sum.
int64_t blocks_of(const MatmulTiles& tiles, const GpuProblem& problem);
int64_t cores_for(const MatmulTiles& tiles, const Machine& machine);

double hopper_cycles(const Machine& machine, const GpuMatmulKind& kind, const GpuProblem& problem,
                     const MatmulTiles& tiles, const HopperCoefficients& coefficients = {});

}  // namespace smalti::ops
