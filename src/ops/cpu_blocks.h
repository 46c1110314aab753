// How a CPU's matrix product is cut up: the tiles of its program, and the blocks of one call.
#pragma once

#include "ops/cpu_products.h"

namespace smalti::ops {

/// A product as its program sees it.
struct CpuProblem {
  MatmulKind kind;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t a_pitch = 0;        ///< In bytes.
  int64_t b_pitch = 0;        ///< In bytes.
  bool a_is_aligned = false;  ///< Its rows start on cache lines.
  bool b_is_aligned = false;
  bool is_turned = false;  ///< It is the transpose of the result that is wanted.
};

struct CpuBlocks {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t steps = 0;  ///< Of k, in a round.
  int64_t parts = 1;
};

/// Whether the machine multiplies elements of this type as they are.
inline bool is_native(const Machine& machine, DataType type) {
  return type == sum_type(type) || uses_amx(machine, type);
}

CpuTiles packed_tiles(const Machine& machine, const CpuProblem& problem, bool fast_math);
/// The blocks that keep the threads busy and move least.
CpuBlocks packed_blocks(const Machine& machine, const CpuProblem& problem, const CpuTiles& tiles);
CpuBlocks thin_blocks(const CpuProblem& problem);

}  // namespace smalti::ops
