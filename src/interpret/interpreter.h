// The reference interpreter. It defines the language: every back end is tested against it.
#pragma once

#include <memory>

#include "runtime/executable.h"

namespace smalti::interpret {

/// Runs tile IR that has been through `canonical_passes()`, one block after another.
///
/// A run raises CheckError for a failed assertion, an access outside a tile, a Parallel loop whose
/// iterations conflict, and a While loop that can never end. Issue and Extern statements, which
/// belong to one machine, are a CompileError.
std::unique_ptr<Executable> compile(const Function& function);

/// Rehearses a call to find a Parallel loop whose iterations conflict, and raises CheckError for
/// one. It prints nothing, leaves the tensors as they were, and stops quietly at any other fault
/// and at a statement that it cannot run.
void check_parallel_loops(const Function& function, const Call& call);

}  // namespace smalti::interpret
