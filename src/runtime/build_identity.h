#pragma once

#include <string>

namespace smalti {

/// Differs between any two builds of Smalti whose code differs.
const std::string& build_identity();

}  // namespace smalti
