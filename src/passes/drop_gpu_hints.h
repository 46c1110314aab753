// For the targets that have no instruction table of a GPU's.
#pragma once

#include "ir/function.h"

namespace smalti {

/// Removes the instructions that change no result there: prefetches, and waits for TMA stores.
Function drop_gpu_hints(const Function& function);

}  // namespace smalti
