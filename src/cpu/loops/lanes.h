// What a loop's body would be like with its iterations as the lanes of vectors. Offsets must be
// flat.
#pragma once

#include <optional>

#include "cpu/target.h"

namespace smalti::cpu {

/// Whether `expr` grows evenly with `counter`, if by an amount that is known only at run time.
bool is_affine(const Expr& expr, const Expr& counter);

class Lanes {
 public:
  /// The lanes are the values of `counter`. A Local that the body writes differs in each.
  Lanes(Expr counter, const Block& body);

  bool varies(const Expr& expr) const;
  /// The elements from one lane's access to the next one's, if that is a constant.
  std::optional<int64_t> step(const Expr& element) const;
  /// For a choice between a contiguous load in the first lanes and one value in the rest, the
  /// number of the former, which may be negative or too many. Else null. It needs no vector mask.
  Expr leading_lanes(const Expr& choice) const;
  /// How many lanes fill the target's vectors.
  int64_t width(const Target& target) const;
  /// Instructions for each point, roughly, with `lanes` of them in use.
  double cost(int64_t lanes) const;

  int scattered_accesses() const { return scattered_accesses_; }

 private:
  Expr count_passing(const Expr& test) const;
  void survey(const Expr& expr);

  Expr counter_;
  ExprSet variables_;
  BufferSet temporaries_;
  int widest_ = 1;  ///< Bytes of a varying value.
  int operations_ = 0;
  int whole_accesses_ = 0;
  int scattered_accesses_ = 0;
};

/// Whether the prelude has a vector form of a function of floats.
bool is_in_prelude(const Expr& call);
/// Whether a function of floats must be left to the C library, one lane at a time.
bool needs_library(const Expr& call);

/// For a comparison of indices that turns once as `lane` grows, the same test in 32 bits. Else
/// null.
Expr compare_lanes(const Expr& comparison, const Expr& lane, int64_t lanes, const Lanes& body);

}  // namespace smalti::cpu
