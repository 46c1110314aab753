// Compiled kernels, kept between processes.
//
// The cache only ever saves time: a damaged entry is built again, and a folder that cannot be
// written is done without. Any number of threads and processes may share a folder. When it
// passes its limit, the entries that have gone unused longest are removed.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace smalti {

/// The bytes stored under `key`, or else the result of `build`, which is then stored. The key must
/// hold all that the result depends on, other than Smalti's own code: source or printed IR, target,
/// options, and the native compiler's version.
std::string cached(std::string_view key, const std::function<std::string()>& build);

/// The path of an entry that is just this shared library, for profilers to read. An Error if the
/// folder cannot be written.
std::string cached_library(std::string_view bytes);

struct CacheUse {
  int64_t entries = 0;
  int64_t bytes = 0;
};

/// Removes entries until at most `bytes` are left. Files of other names are not touched or counted.
CacheUse trim_cache(int64_t bytes);
/// SMALTI_CACHE_LIMIT in bytes, or else 1 GiB.
int64_t cache_limit();

/// SMALTI_CACHE_DIR, or else `smalti` in the user's cache folder; empty if there is neither.
std::string cache_folder();

}  // namespace smalti
