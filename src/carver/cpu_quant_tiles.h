// The tiles of the low-bit product on a CPU.
#pragma once

#include "carver/cpu_blocks.h"
#include "programs/quant_product.h"

namespace smalti::carver {

/// Whether an expert's m rows of x are so many that they share panels of widened weights.
bool takes_panels(const Machine& machine, const programs::QuantKind& kind, int64_t m);

struct CpuQuantPanels {
  v1::DataType operand = v1::float32;
  programs::CpuTiles tiles;
  CpuBlocks blocks;
};

/// For m rows of x in all, and a weight of (n, k) for each expert.
CpuQuantPanels cpu_quant_panels(const Machine& machine, const programs::QuantKind& kind, int64_t m,
                                int64_t n, int64_t k, int64_t experts);

/// Which of the other programs a CPU runs, for m rows of x and an n × k weight in units of `lanes`.
programs::CpuQuantTiles cpu_quant_tiles(const Machine& machine, const programs::QuantKind& kind,
                                        int64_t m, int64_t n, int64_t k, int64_t lanes);

}  // namespace smalti::carver
