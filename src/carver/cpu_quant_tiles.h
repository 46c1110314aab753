// The tiles of the low-bit product on a CPU.
#pragma once

#include "arch/machine.h"
#include "programs/quant_product.h"

namespace smalti::carver {

/// Which program a CPU runs.
struct CpuQuantTiles {
  bool multiplies_digits = false;
  int64_t tokens = 1;  ///< The rows of x in a block.
  int64_t units = 1;   ///< Of the weight, in a block.
};

/// For m rows of x, and a weight whose n rows are in units of `lanes`.
CpuQuantTiles cpu_quant_tiles(const Machine& machine, const programs::QuantKind& kind, int64_t m,
                              int64_t n, int64_t lanes);

}  // namespace smalti::carver
