// `#line` directives, by which a profiler shows the program's lines in place of generated ones.
#pragma once

#include <string>
#include <string_view>

#include "ir/stmt.h"

namespace smalti {

/// `text`, whose lines end in newlines, with each of them said to come from `location`.
std::string map_lines(std::string_view text, const SourceLocation& location);

/// Each function defined in `source` that `callers` calls is said to come from its first call.
std::string map_callees(std::string_view source, const Block& callers);

}  // namespace smalti
