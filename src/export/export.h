// A function as a shared library and a C header, which need no Smalti, Python or compiler to run.
#pragma once

#include <string>

#include "driver/targets.h"

namespace smalti {

/// Writes the library to `path`, such as "out/libgemm.so", and the header beside it, as
/// "out/gemm.h". They offer `int gemm(...)`, which takes every tensor as a pointer, and
/// `const char* gemm_error(void)`. Returns the header's path.
std::string export_library(const Function& function, const Target& target,
                           const CompileOptions& options, const std::string& path);

}  // namespace smalti
