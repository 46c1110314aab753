// Microkernels: functions that keep a block of a product in registers while they run along k.
#pragma once

#include <string>

#include "cpu/target.h"
#include "tessellate/cover.h"

namespace smalti::cpu {

/// The size of the prelude's Lookahead.
inline constexpr int kLookaheadBoxes = 8;
inline constexpr int kLookaheadWords = 3 + 5 * kLookaheadBoxes;
/// The size of the prelude's Terms, and of its Offsets.
inline constexpr int kTermsWords = 40;

/// `void name(lookahead, c, a, b, bool clear, ...)`, which does c += a × b or c = a × b for one
/// block of a patch. The rows of c are contiguous, and b is in one panel. With paired products it
/// also takes the Terms of its rows and of its columns.
struct Microkernel {
  /// Stands for a number that each call passes. Those follow `clear`, in the order below.
  static constexpr int64_t kPassed = -1;

  tessellate::Patch patch;
  int64_t repeats = 1;  ///< Of the block, along k.
  int64_t c_pitch = 0;
  int64_t a_pitch = 0;
  int64_t a_step = 1;  ///< Along k.
  int64_t panel_width = 0;
  bool flips_b = false;        ///< See `tessellate::flips_b`.
  bool keeps_offsets = false;  ///< It then takes the Offsets of its rows, which are a tile's.

  /// How many of the first columns have paired products.
  int64_t paired_columns() const;
  /// The function's name, which differs between any two that differ, and its source.
  std::pair<std::string, std::string> definition(const Target& target) const;
};

}  // namespace smalti::cpu
