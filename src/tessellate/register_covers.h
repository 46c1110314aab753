// Covers of a product by blocks that a CPU keeps in registers while it runs along k.
#pragma once

#include "tessellate/cover.h"

namespace smalti::tessellate {

/// The width of the panels in which an operand b that is `n` wide is laid out. No block crosses
/// one.
int64_t panel_width(const Instruction& instruction, int64_t n, const Machine& machine);

/// The candidates, the homogeneous one first. The product's b is part of a tile `tile_width` wide.
/// A second instruction joins if it takes the operands in the same form: beside vectors it gets
/// some of a block's columns, and beside tiles some more rows.
std::vector<Cover> register_covers(const Task& task, int64_t tile_width, const Machine& machine,
                                   bool fast_math);

}  // namespace smalti::tessellate
