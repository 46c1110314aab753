// The rows of a mixture of experts, cut into tiles that each belong to one expert. `counts` says
// how many rows each expert takes, in order. Counts are clipped to the rows that there are, and the
// rows that they leave over form tiles that are idle.
#pragma once

#include "programs/program.h"

namespace smalti::programs {

struct RowTile {
  Value first;
  Value end;  ///< Of the expert's rows, and so perhaps of later tiles'.
  Value expert;
  Value is_idle;  ///< It has no expert, and perhaps no rows.
};

/// At least the number of tiles, whatever the counts are.
inline Value most_row_tiles(const Value& rows, const Value& experts, const Value& height) {
  return T::min(ceil_div(rows, height) + experts, rows);
}

/// These go through the counts, which a GPU's block can afford only for a few experts.
Value scan_for_count(const Buffer& counts, const Value& rows, const Value& height);
RowTile scan_for_tile(const Buffer& counts, const Value& rows, const Value& tile,
                      const Value& height);

/// The tiles as a tensor of (1 + most_row_tiles, kRowTableFields), whose first row counts them.
inline constexpr int64_t kRowTableFields = 4;
class RowTable {
 public:
  /// Declares the parameter.
  RowTable();

  Value count() const { return table_(0, 0); }
  /// A tile past the last is idle, and has no rows.
  RowTile operator[](const Value& tile) const;

 private:
  Buffer table_;
};

/// (counts, table, the number of rows, a tile's height), on a GPU, for fewer than `most_experts`.
PrimFunc tabulate_rows(int64_t most_experts);

}  // namespace smalti::programs
