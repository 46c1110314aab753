#pragma once

#include "arch/machine.h"

namespace smalti {

/// Times a few register-only loops, for about a millisecond, to find how many multiply-add pipes
/// this CPU has and whether its adders and its tile unit work beside them. `host` has its features.
std::vector<Unit> measure_units(const Machine& host);

}  // namespace smalti
