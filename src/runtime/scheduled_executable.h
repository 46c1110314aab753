// Runs a function's schedule: the host's loops around its launches.
#pragma once

#include <memory>

#include "runtime/executable.h"

namespace smalti {

/// `launches` was compiled from `function`. It is returned as it is if there is no schedule.
std::unique_ptr<Executable> with_schedule(const Function& function,
                                          std::unique_ptr<Executable> launches);

}  // namespace smalti
