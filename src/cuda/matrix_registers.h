#pragma once

#include "cuda/lowering.h"

namespace smalti::cuda {

/// Keeps the native compiler from moving any access to a fragment's registers across this point.
Block pin_registers(const Lowering& state, const Buffer& fragment, const SourceLocation& at);

}  // namespace smalti::cuda
