// Compiled kernels, kept between processes.
//
// The cache only ever saves time: a damaged entry is built again, and a folder that cannot be
// written is done without. Any number of threads and processes may share a folder.
#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace smalti {

/// The bytes stored under `key`, or else the result of `build`, which is then stored. The key must
/// hold all that the result depends on, other than Smalti's own code: source or printed IR, target,
/// options, and the native compiler's version.
std::string cached(std::string_view key, const std::function<std::string()>& build);

/// SMALTI_CACHE_DIR, or else `smalti` in the user's cache folder; empty if there is neither.
std::string cache_folder();

/// Differs between any two builds of Smalti whose code differs.
const std::string& build_identity();

}  // namespace smalti
