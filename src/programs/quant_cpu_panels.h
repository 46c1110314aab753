// The low-bit product on a CPU, for every type and many rows of x. It is a dense product whose
// panels are widened as they are packed.
#pragma once

#include "programs/cpu_block.h"
#include "programs/quant_product.h"

namespace smalti::programs {

/// (x, [x's scales], [rows for each expert], y, the tensors of a CpuWeight, the BlockSizes). The
/// weights are widened to `operand`, and the tiles' step is the weight's run.
PrimFunc cpu_panel_matmul(const QuantKind& kind, int64_t lanes, DataType operand,
                          const CpuTiles& tiles);

}  // namespace smalti::programs
