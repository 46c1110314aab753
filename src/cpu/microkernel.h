// Microkernels: functions that keep a block of a product in registers while they run along k.
#pragma once

#include <string>

#include "cpu/target.h"

namespace smalti::cpu {

/// The largest block of c that fits the registers.
struct RegisterBlock {
  int64_t rows = 0;
  int64_t columns = 0;  ///< Also the width of b's panels.
};

/// For an operand b that is `n` wide.
RegisterBlock register_block(const Instruction& instruction, int64_t n, const Target& target);

/// How many neighbours along k lie together in b's panels.
int64_t k_group(const Instruction& instruction);

/// Whether the operands are in tile registers, which must be configured before use.
bool uses_tile_registers(const Instruction& instruction);

/// The size of the prelude's Lookahead.
inline constexpr int kLookaheadBoxes = 8;
inline constexpr int kLookaheadWords = 1 + 5 * kLookaheadBoxes;

/// `void name(lookahead, c, a, b, bool clear)`, which does c += a × b or c = a × b. The rows of a
/// and c are contiguous, and b is one panel.
struct Microkernel {
  Handle<Instruction> instruction;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t a_pitch = 0;
  int64_t c_pitch = 0;
  int64_t panel_width = 0;

  /// Differs between any two that differ.
  std::string name() const;
  std::string source() const;
};

/// Defines `configure_tiles()` and `release_tiles()`.
std::string tile_register_source();

}  // namespace smalti::cpu
