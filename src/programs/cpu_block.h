// One block of a large product on a CPU. It goes along k in rounds: it packs the round's panels of
// b, which stay in the second cache, and multiplies each strip of a by them. Matrices, convolutions
// and low-bit weights differ only in where their operands come from.
#pragma once

#include <functional>

#include "programs/program.h"

namespace smalti::programs {

/// A block is covered with products of strip × panel. At the tensor's ends they have `sliver` rows,
/// or fewer vectors.
struct CpuTiles {
  int64_t strip = 0;
  int64_t sliver = 0;
  int64_t panel = 0;
  int64_t lanes = 0;
  int64_t step = 0;    ///< A product goes along k by this much at a time,
  int64_t depth = 0;   ///< and at most this far.
  int64_t packed = 0;  ///< The rows of panels that a block holds at once; 0 reads b in place.
  int64_t sums = 0;    ///< The pieces of c that it holds, each strip × panel; 0 sums in place.
  bool copies_a = false;
  bool has_ragged_step = false;    ///< The last step along k may leave a, which is read in place.
  bool prefetches = false;         ///< The next strip of a, and each piece of c.
  bool writes_strips = false;      ///< Sums go to c a strip at a time, and not piece by piece.
  bool transposes_result = false;  ///< c is (parts, n, m), as the operands were swapped.
  bool may_pair = false;           ///< Paired products need a constant depth.
};

inline constexpr int64_t kShallowest = 8;  ///< A panel counts as at least so many packed rows.

/// Three scalar parameters, chosen for each call. Only the strips and panels that hold something
/// are computed, so one kernel suits every size and number of threads. A block of one round holds
/// the sums of one strip, and any other holds all of its own.
struct BlockSizes {
  Value height = T::max(T::Scalar("height", T::int32), 1);
  Value width = T::max(T::Scalar("width", T::int32), 1);
  Value steps = T::max(T::Scalar("steps", T::int32), 1);  ///< Of k, in a round.
};

/// What a block computes. Its rows should go along x, where the blocks of one round can keep their
/// panels for each other.
struct BlockPlace {
  Value row, rows, column;
  Value part = 0;  ///< Of k.
};

/// So many terms of the sum, from `first` on.
struct Terms {
  Value first, count;
};

/// The panels that a round fills.
struct Panels {
  Value column, count;
  /// `k` counts from the round's first term, and `j` from the panel's first column.
  std::function<T::Element(const Value& panel, const Value& k, const Value& j)> at;
};

struct BlockOperands {
  /// A box of a tensor, by its place in the matrix and its sides as they are stored.
  using Box = std::function<T::Region(const Value& row, const Value& column, const Extents& sides)>;

  DataType type = T::float32;  ///< Of the copies.
  Value n, k;
  Value parts = 1;
  bool transpose_a = false;  ///< Its strips are (k, m).
  bool transpose_b = false;  ///< Its panels are (n, k).
  int64_t spare_terms = 0;   ///< A strip has room for so many more, which nothing reads.
  /// Fills a strip, with zeros past the end of k.
  std::function<void(const Buffer& strip, const Value& top, const Value& rows, const Terms&)>
      copy_a;
  std::function<void(const Panels&, const Terms&)> pack_b;
  std::function<void(const Value& row, const Value& column, const Value& sum)> store;
  /// Optional: whether a strip has terms in a step. Where it has none, they count as zeros.
  /// It needs sums that are not in place.
  std::function<Value(const Value& top, const Value& k)> has_terms;
  Box a, b, c;  ///< Needed where the tiles leave that operand in place.
};

void multiply_block(const CpuTiles& tiles, const BlockSizes& sizes, const BlockOperands& operands,
                    const BlockPlace& place);

}  // namespace smalti::programs
