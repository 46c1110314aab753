// The fields of a plan that need no price. A producer, persistent blocks, overlap and the longest
// blocks first are taken wherever they are legal, unless a plan says otherwise. The rest follow
// from what a block takes, and so are settled once that is known.
#pragma once

#include "cost/fit.h"
#include "passes/pass.h"

namespace smalti::plan {

bool allows_producer(const Machine& machine, const CompileOptions& options);
bool allows_clusters(const Machine& machine);

/// Whether nothing that the kernel does depends on how many threads it has.
bool ignores_thread_count(const Kernel& kernel);
/// How many of a fixed grid's blocks the busiest multiprocessor gets.
std::optional<int64_t> blocks_per_core(const Kernel& kernel, const Machine& machine);
/// Whether fragments would spill that twice the threads could share.
bool wants_more_threads(int threads, const cost::Footprint& footprint);
/// Where a multiprocessor could take two blocks, early ones would crowd onto the first free ones.
bool launches_early(const Plan& plan, const Machine& machine, int resident_blocks);

}  // namespace smalti::plan
