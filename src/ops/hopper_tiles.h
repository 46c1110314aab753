// The tiles of a product on Hopper, for types of 8 and 16 bits.
#pragma once

#include "ops/tiles.h"

namespace smalti::ops {

/// Every tile, split and cluster that suits the product.
std::vector<MatmulTiles> hopper_tilings(const Machine& machine, const GpuMatmulKind& kind,
                                        const GpuProblem& problem);

/// The best of them, by an estimate that is made for this one program.
MatmulTiles hopper_tiles(const Machine& machine, const GpuMatmulKind& kind,
                         const GpuProblem& problem);

}  // namespace smalti::ops
