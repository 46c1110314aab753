// IR as text. The text of a function holds everything that its meaning depends on, so it serves as
// a cache key; it holds no source locations.
#pragma once

#include <string>

#include "ir/function.h"

namespace smalti {

std::string to_string(const Scalar& value);
std::string to_string(const Expr& expr);
std::string to_string(const Block& block);
std::string to_string(const Function& function);
/// "128×64".
std::string shape_text(const Shape& shape);

}  // namespace smalti
