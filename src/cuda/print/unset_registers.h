// Finds the registers that must be declared with a value.
#pragma once

#include "ir/function.h"

namespace smalti::cuda {

/// The arrays in registers that a loop reads where no write is sure to have come first, as in
/// `if (i > 0) use(last); last = next;`. If `last` starts undefined, ptxas uses this trip's `next`.
BufferSet unset_registers(const Block& body);

}  // namespace smalti::cuda
