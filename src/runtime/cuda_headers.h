// The headers that imported source takes for granted, and that NVRTC does not come with.
#pragma once

#include <span>

namespace smalti {

struct CudaHeader {
  const char* name;
  const char* text;
};

/// They build on the names that a kernel with imported source starts with.
std::span<const CudaHeader> built_in_headers();

}  // namespace smalti
