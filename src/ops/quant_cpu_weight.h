// A weight as a CPU's products read it. A vector's lanes are rows of the weight, and each lane's
// word holds that row's next codes.
//
// Codes whose levels are bytes are dealt to the four bytes of a word in turn, so that one shift and
// one mask give four neighbours as bytes. Floats are dealt to halfwords. A first pass moves their
// bits to the places of float16 or bfloat16, with twice as many lanes as float32 has, and leaves
// them in the first cache.
#pragma once

#include <map>

#include "ops/quant_programs.h"

namespace smalti::ops {

class CpuWeight {
 public:
  /// One lane's part of a run of a unit's span.
  struct Place {
    Expr unit, span, lane, run;
    Expr scale, zero;  ///< If the span is one group, they may be at hand.
    std::map<std::pair<const BufferNode*, int64_t>, Expr> words;
  };

  /// Declares the tensors: codes, [positions], scales, [zeros], [the blocks' scales, [minimums and
  /// the blocks' minimums]], factors, [table].
  CpuWeight(Builder& b, const QuantKind& kind, const QuantProduct& product, int64_t lanes);

  const Expr spans = variable("spans");
  const int64_t span;
  const int64_t
      run;  ///< The fewest columns that are whole words. Code for that many is written out.

  /// The kernel whose blocks each give `tokens` by up to `channels` of y. `multiply` adds to those
  /// sums, for `count` units from `first` on.
  using Multiply = std::function<void(const Buffer& sums, const Expr& first, const Expr& count,
                                      const QuantProduct::Rows& rows)>;
  void launch(int64_t tokens, int64_t channels, const Multiply& multiply);
  /// States what the launch guarantees, so that no access needs a guard.
  void within(const Expr& unit, const Expr& token, const Builder::Body& body);
  /// A loop over the units' runs and their lanes. The units take turns by the span, since a core
  /// reads several streams faster than one. It fetches ahead a run at a time, since the requests
  /// for a whole span would stall the core.
  void stream(const Expr& first, const Expr& count, const Expr& token,
              const std::function<void(Place&, const Expr& channel)>& body);
  /// The loop over one run's lanes, in which its levels may be read.
  void for_each_lane(Place place, const std::function<void(Place&)>& body);

  // Of the group that holds a column of the run. Integer codes are unsigned.
  Expr scale(const Place& place, int64_t column) const;
  Expr zero(const Place& place, int64_t column) const;
  Expr minimum_of(const Place& place, int64_t column) const;
  /// The weights of a group, as far as it is in the run, before its scale. They are `shortfall()`
  /// times too small.
  Indices levels(Place& place, int64_t first);
  double shortfall() const;
  /// A word whose bytes have, in their low bits, the levels of columns 4 × number and on.
  Expr four_codes(Place& place, int64_t number);

 private:
  int64_t words_for(int64_t columns, int bits) const;
  Expr word(const Buffer& plane, int bits, Place& place, const Expr& number);
  Expr code(const Buffer& plane, DataType type, Place& place, int64_t number);
  void move_to_halves(Place place);
  Expr moved_to_half(const Buffer& plane, Place& place, int64_t number);
  Expr from_half(const Place& place, int64_t number) const;
  Expr of_group(const Buffer& tensor, const Buffer& blocks, const Place& place,
                int64_t column) const;

  Builder& b_;
  const QuantKind& kind_;
  const QuantProduct& p_;
  int64_t lanes_;
  Buffer codes_, positions_, scales_, zeros_, block_scales_, minimums_, block_minimums_;
  Buffer factors_, table_, levels_;
  Buffer halves_, pairs_;  ///< One tile: (pair of columns, lane), as uint16 and as uint32.
};

/// Rows of x that are cut into pieces, each of which is rounded to integers up to `top`, which
/// is below 2^22.
class RoundedPieces {
 public:
  RoundedPieces(Builder& b, int64_t count, int64_t length, double top);

  /// Reads a tile's worth of a row of x.
  void read(const QuantProduct& product, const Expr& row, const Expr& column);
  Expr step(const Expr& piece) const;
  /// Of the largest of all the pieces, as float32 stores it.
  Expr exponent() const;
  /// In steps.
  Expr rounded(const Indices& index) const;

  const Buffer values;

 private:
  Builder& b_;
  double top_;
  Buffer sizes_, peaks_;
};

}  // namespace smalti::ops
