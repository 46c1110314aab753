// A float32 product on the tensor cores, at float32's accuracy. Each factor is the exact sum of
// three bfloat16 parts, and six of the parts' nine products are large enough to count:
//
//   c += a × b   ->   t = a₂b₀ + a₀b₂ + a₁b₁ + a₁b₀ + a₀b₁ + a₀b₀;  c += t
//
// Tensor cores cut their sums off instead of rounding them, so t takes only a few steps of k, with
// the small products first. A block that meets a value which is no such sum, or whose products
// could overflow, multiplies on the scalar units from there on. So infinities, NaN and subnormal
// numbers come out as they do there.
#pragma once

#include "cuda/kernel_state.h"

namespace smalti::cuda {

class FactorSplitter {
 public:
  /// Appends what runs a Gemm to the block.
  using Select = std::function<void(const Stmt&, Block&)>;

  explicit FactorSplitter(Lowering& state) : state_(state) {}

  /// What replaces the Gemm. `select` gets Gemms of bfloat16, and one of float32.
  Block split(const Stmt& stmt, bool in_loop, const Select& select);
  /// What must run before all that `split` has given.
  Block start() const;

 private:
  /// A fragment that only takes 16-bit floats needs fewer than three.
  int parts_needed(const Buffer& factor) const;
  std::vector<Region> parts_of(const Stmt& stmt, const Region& factor, Scope scope, Block& out);
  /// The tensor cores sum `depth` steps of k at a time.
  Block add_chunk(const Stmt& stmt, const Gemm& chunk, int64_t depth, const Select& select);

  Lowering& state_;
  // Each thread's: the bits that its parts have left over, and the largest size among its values.
  Expr left_over_, largest_;
  Expr is_unfit_;  ///< The block's.
};

}  // namespace smalti::cuda
