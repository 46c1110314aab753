// Computes two 16-bit floats at once, in the halves of a register. A small integer becomes a float
// by being masked into the mantissa of a power of two, which is then subtracted. A small float has
// its sign and magnitude moved into place, and its bias multiplied away. Both are exact.
#pragma once

#include "cuda/threads/word_math.h"

namespace smalti::cuda {

class HalfPairs : public WordMath {
 public:
  HalfPairs(Lowering& state, DataType type, SourceLocation location, Block& out)
      : WordMath(state, std::move(location), out), type_(type) {}

  /// A uint32 with `low` and `high` as its halves.
  Expr pair(const Expr& low, const Expr& high);

 private:
  /// A word that has the two fields at one place in each half.
  Window window(const Field& low, const Field& high);
  Expr widen(const Expr& low, const Expr& high);
  /// Times `factor`, which costs nothing, and saves a step if it undoes the change of bias.
  Expr widen_floats(const Expr& low, const Expr& high, double factor);
  /// Halves of floats with five exponent bits, as float16, which has no room for their largest. The
  /// magnitudes are halved as bfloat16, which `type_` must be, with float16's bias.
  Expr halve_floats(const Expr& low, const Expr& high);
  Expr from_other_half(const Expr& low, const Expr& high);
  /// `low` and `high`, less `less_low` and `less_high` if those are defined.
  Expr widen_integers(const Field& low, const Field& high, const Expr& less_low,
                      const Expr& less_high);
  Expr both(double value) const;
  Expr multiply_add(const Expr& a, const Expr& b, const Expr& c);

  DataType type_;
};

}  // namespace smalti::cuda
