// Operations on whole tiles.
#pragma once

#include "smalti/language/buffers.h"

#pragma GCC visibility push(default)
namespace smalti::v1::language {

enum class GemmWarpPolicy : uint8_t { Square, FullRow, FullCol };

struct GemmOptions {
  bool transpose_A = false;
  bool transpose_B = false;
  GemmWarpPolicy policy = GemmWarpPolicy::Square;
  Operand clear_accum = false;
};

struct ReduceOptions {
  int dim = -1;
  bool clear = true;
};

/// How soon what a load brings into a GPU's L2 cache should leave it.
enum class Eviction : uint8_t { Normal, First, Last };

struct CopyOptions {
  Eviction eviction_policy = Eviction::Normal;
};

void copy(const Region& source, const Region& destination, CopyOptions options = {});
void fill(const Region& destination, const Operand& value);
inline void clear(const Region& destination) { fill(destination, 0); }
void gemm(const Region& a, const Region& b, const Region& c, const GemmOptions& options = {});
/// The same with a 2:4 sparse `a`, of which `kept` holds half of each row.
void gemm_sp(const Region& kept, const Region& metadata, const Region& b, const Region& c,
             const GemmOptions& options = {});
void reduce_sum(const Region& source, const Region& destination, ReduceOptions options = {});
void reduce_max(const Region& source, const Region& destination, ReduceOptions options = {});
void reduce_min(const Region& source, const Region& destination, ReduceOptions options = {});
void cumsum(const Region& source, const Region& destination, int dim = 0);

}  // namespace smalti::v1::language
#pragma GCC visibility pop
