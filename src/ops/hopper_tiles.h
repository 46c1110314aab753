// The tiles of a product on Hopper, by an estimate that is made for this one program.
#pragma once

#include "ops/tiles.h"

namespace smalti::ops {

/// For types of 8 and 16 bits. It weighs every tile, split and cluster.
MatmulTiles hopper_tiles(const Machine& machine, const GpuMatmulKind& kind,
                         const GpuProblem& problem);

}  // namespace smalti::ops
