// A weight as a CPU's products read it. A vector's lanes are rows of the weight, and each lane's
// word holds that row's next codes.
//
// Codes whose levels are bytes are dealt to the four bytes of a word in turn, so that one shift and
// one mask give four neighbours as bytes. Floats are dealt to halfwords. A first pass moves their
// bits to the places of float16 or bfloat16, with twice as many lanes as float32 has, and leaves
// them in the first cache.
#pragma once

#include <map>

#include "programs/quant_product.h"

namespace smalti::programs {

inline constexpr int kMantissaBits = 23;  ///< Of a float32.

class CpuWeight {
 public:
  /// One lane's part of a run of a unit's span.
  struct Place {
    Value unit, span, run;
    Value lane = 0;
    std::optional<Value> scale, zero;  ///< If the span is one group, they may be at hand.
    /// Those read so far, by the name of their tensor and their number.
    std::map<std::pair<std::string, int64_t>, Value> words;
    std::map<int64_t, Value> codes;  ///< What `four_codes` has given.
  };

  /// Declares the tensors: codes, [positions], scales, [zeros], [the blocks' scales, [minimums and
  /// the blocks' minimums]], factors, [table].
  CpuWeight(const QuantKind& kind, const QuantProduct& product, int64_t lanes);

  const Value spans = T::dynamic("spans");
  const int64_t span;
  /// The fewest columns that are whole words. Code for that many is written out.
  const int64_t run;

  /// The kernel whose blocks each go through some units, as many at once as it has streams.
  /// `multiply` adds to the sums of y, for `count` units from `first` on.
  using Multiply = std::function<void(const Buffer& sums, const Value& first, const Value& count,
                                      const QuantProduct::Rows& rows)>;
  void launch(const CpuQuantTiles& tiles, const Multiply& multiply);
  /// For a kernel that is launched otherwise, before it reads any level.
  void load_table();
  Value units() const { return codes_.shape()[0]; }
  /// States what the launch guarantees, so that no access needs a guard.
  void within(const Value& unit, const Value& token, const std::function<void()>& body) const;
  /// A loop over the units' runs and their lanes. The units take turns by the span. It fetches
  /// ahead a run at a time, since the requests for a whole span would stall the core.
  void stream(const CpuQuantTiles& tiles, const Value& first, const Value& count,
              const Value& token, const std::function<void(Place&, const Value& channel)>& body);
  /// The loop over one run's lanes, in which its levels may be read.
  void for_each_lane(Place place, const std::function<void(Place&)>& body);

  // Of the group that holds a column of the run. Integer codes are unsigned.
  Value scale(const Place& place, int64_t column) const;
  Value zero(const Place& place, int64_t column) const;
  Value minimum_of(const Place& place, int64_t column) const;
  /// The weights of a group, as far as it is in the run, before its scale. They are `shortfall()`
  /// times too small.
  std::vector<Value> levels(Place& place, int64_t first);
  double shortfall() const;
  Value raised(const Value& value) const { return shortfall() == 1 ? value : value * shortfall(); }
  /// What all the scales of the lane's row are multiplied by.
  Value factor(const Place& place) const { return factors_(place.unit * lanes_ + place.lane); }
  /// A word whose bytes have, in their low bits, the levels of columns 4 × number and on.
  Value four_codes(Place& place, int64_t number);

 private:
  int64_t words_for(int64_t columns, int bits) const;
  Value word(const Buffer& plane, int bits, Place& place, int64_t number) const;
  Value code(const Buffer& plane, DataType type, Place& place, int64_t number);
  void move_to_halves(Place place);
  Value moved_to_half(const Buffer& plane, Place& place, int64_t number);
  Value from_half(const Place& place, int64_t number) const;
  Value of_group(const Buffer& tensor, const Buffer& blocks, const Place& place,
                 int64_t column) const;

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
  RoundedPieces(int64_t count, int64_t length, double top);

  /// Reads a tile's worth of a row of x.
  void read(const QuantProduct& product, const Value& row, const Value& column);
  Value step(const Value& piece) const;
  /// Of the largest of all the pieces, as float32 stores it.
  Value exponent() const;
  /// In steps.
  Value rounded(const Value& piece, const Value& i) const;

  const Buffer values;

 private:
  double top_;
  Buffer sizes_, peaks_;
};

}  // namespace smalti::programs
