#pragma once

#include "ir/function.h"

namespace smalti {

/// Checks what every pass may rely on, in tile IR and in lowered code alike: each variable is
/// defined once and before its uses, each buffer is declared, and types, ranks and extents agree.
/// A failure is an internal error, since the builder refuses such programs.
void verify(const Function& function);

}  // namespace smalti
