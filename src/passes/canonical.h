// The passes that `canonical_passes` lists. Each is in the file of its name.
#pragma once

#include "ir/function.h"

namespace smalti {

/// Makes an index count from the end of its axis if it is negative whatever the sizes.
///
///   for i in 4: B[i] = A[-1 - i] + A[i - 4]   ->   for i in 4: B[i] = A[n - 1 - i] + A[i - 4]
Function count_from_ends(const Function& function);

/// Marks the arguments that an imported function takes as pointers to constants.
Function find_read_only_pointers(const Function& function);

/// Marks the int32 and int64 arithmetic that may wrap. The rest is exact, as the analysis takes it.
Function wrap_integers(const Function& function);

/// Stops a Parallel loop that only stores to a fragment at the fragment's end, with a warning.
///
///   parallel (i, j) in 64×128: f[i, j] *= s[i]   ->   parallel (i, j) in 64×32: f[i, j] *= s[i]
Function clip_parallel_loops(const Function& function);

/// Drops the search for a factor other than 1 that comes before a scaling by those factors. It
/// would have every thread read them all, and each product can test its own.
///
///   parallel i: if s[i] != 1: any = 1;  if any == 1: parallel (i, j): x[i, j] *= s[i]
///     ->   parallel (i, j): if s[i] != 1: x[i, j] *= s[i]
Function localise_rescaling(const Function& function);

/// Gives a thread's flag, which one Parallel loop raises and later ones test, a value for each
/// element of the fragment that those loops share: as if each element had a thread of its own.
///
///   ok = true; parallel i: { y[i] = fast(x[i]); ok = ok && fits(x[i]) }; parallel i: if !ok: ...
///     ->   ok[:] = true; parallel i: { y[i] = fast(x[i]); ok[i] = ok[i] && fits(x[i]) }; ...
Function spread_flags(const Function& function);

/// Refuses an access that provably leaves a tile.
Function check_program(const Function& function);

/// Refuses a kernel in which what a tile holds before it is written provably reaches a tensor or
/// decides a branch. Otherwise, an accumulator that nothing fills starts at its identity.
Function check_initialisation(const Function& function);

/// Turns a condition on the thread index alone into Threads statements, where it holds collective
/// statements or barriers and picks neighbouring threads.
///
///   if thread < 128: copy(a, b)   ->   threads 0..128: copy(a, b)
Function find_thread_ranges(const Function& function);

/// Where threads seem to part before a barrier, splits each Local that is used for several things,
/// since one use may vary by thread and another not.
///
///   x = A[thread]; s[thread] = x; x = s[0]; if x > 0: barrier
///     ->   y = A[thread]; s[thread] = y; x = s[0]; if x > 0: barrier
Function separate_locals(const Function& function);

/// Makes a Local of each fragment that threads give different values outside Parallel loops.
Function privatise_fragments(const Function& function);

/// Turns tile operations that each thread runs for itself into loops: those on Local buffers, and
/// those inside Parallel loops. A Parallel loop that only computes Local values for later is one.
/// A Copy between overlapping regions goes through a temporary.
Function expand_private_operations(const Function& function);

/// Refuses a collective statement or barrier that only some threads reach, or whose operands vary
/// by thread.
Function check_collectives(const Function& function);

/// Computes an index of a tensor in 64 bits wherever 32 may not hold it.
Function widen_indices(const Function& function);

}  // namespace smalti
