// The threads that run a CPU kernel's blocks.
#pragma once

#include <cstdint>
#include <functional>

namespace smalti {

/// SMALTI_NUM_THREADS as it was at the first call, or else the cores that the process may use.
int thread_count();

/// Calls `body(begin, end)` on pieces of [0, count), which start in order, and returns when all are
/// done. The calling thread takes part; while another caller has the pool, it works alone. If
/// `body` throws, no more pieces start and the first exception is thrown here. Works after a fork.
void parallel_for(int64_t count, const std::function<void(int64_t, int64_t)>& body);

}  // namespace smalti
