// How a CPU's matrix product is cut up: the tiles of its program, and the blocks of one call.
#pragma once

#include "carver/cpu_vectors.h"
#include "programs/cpu_products.h"

namespace smalti::carver {

/// Where the operands come from. Only matrices are summed in parts.
enum class CpuSource : uint8_t { Matrices, Images, LowBitWeight };

/// A product as its program sees it.
struct CpuProblem {
  programs::CpuProductKind kind;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t a_pitch = 0;        ///< In bytes.
  int64_t b_pitch = 0;        ///< In bytes.
  bool a_is_aligned = false;  ///< Its rows start on cache lines.
  bool b_is_aligned = false;
  bool is_swapped = false;  ///< Its operands are swapped, so it gives the transpose of the result.
  int64_t items = 1;        ///< The products of a batch, or the experts that each take m rows.
  CpuSource source = CpuSource::Matrices;
  int64_t step = 0;  ///< Above 0, the terms that the source gives at a time.
  int64_t line = 0;  ///< Above 0, so many rows at a time of an image's a lie evenly in memory.
};

struct CpuBlocks {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t steps = 0;  ///< Of k, in a round.
  int64_t parts = 1;
};

/// The step for a convolution whose windows are runs of that length. It divides them if it can.
int64_t step_along_run(const Machine& machine, v1::DataType type, int64_t length);

programs::CpuTiles packed_tiles(const Machine& machine, const CpuProblem& problem, bool fast_math);
/// What tells its program from those of other tiles.
Shape code_of(const programs::CpuTiles& tiles);
/// The blocks with which the busiest thread moves the fewest bytes.
CpuBlocks packed_blocks(const Machine& machine, const CpuProblem& problem,
                        const programs::CpuTiles& tiles);

/// Whether a has so few rows that b is best streamed as it lies. That pays for more rows where it
/// needs no sums across lanes, and for still more where b comes from beyond the second cache.
bool is_thin(const Machine& machine, const programs::CpuProductKind& kind, int64_t m, int64_t n,
             int64_t k);
CpuBlocks thin_blocks(const CpuProblem& problem);

}  // namespace smalti::carver
