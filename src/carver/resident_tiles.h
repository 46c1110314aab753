// The tiles of a programs::ResidentProduct.
#pragma once

#include "arch/machine.h"
#include "programs/quant_resident.h"

namespace smalti::carver {

struct ResidentSizes {
  int64_t tokens = 1;
  int64_t columns = 0;
  int64_t units = 1;  ///< That are multiplied at once.
};

/// Nothing if the rows of x leave too little shared memory.
std::optional<programs::QuantTiles> resident_tiles(const Machine& machine,
                                                   const programs::QuantKind& kind,
                                                   const ResidentSizes& sizes);

}  // namespace smalti::carver
