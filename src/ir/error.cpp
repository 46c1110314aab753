#include "ir/error.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace smalti {

std::string to_string(const SourceLocation& location) {
  if (!location) return "";
  const size_t slash = location->file.find_last_of('/');
  const size_t start = slash == std::string::npos ? 0 : slash + 1;
  return fmt::format("{}:{}", location->file.substr(start), location->line);
}

std::string format_diagnostic(const SourceLocation& location, const std::string& cause,
                              const std::string& way_out) {
  std::string message = location ? fmt::format("{}: {}", to_string(location), cause) : cause;
  const size_t indent = location ? location->text.find_first_not_of(" \t") : std::string::npos;
  if (indent != std::string::npos) {
    const size_t end = location->text.find_last_not_of(" \t\r\n") + 1;
    const int caret = std::max(0, location->column - static_cast<int>(indent));
    message += fmt::format("\n    {}\n    {}^", location->text.substr(indent, end - indent),
                           std::string(caret, ' '));
  }
  if (!way_out.empty()) message += "\n  " + way_out;
  return message;
}

LocatedError::LocatedError(SourceLocation location, std::string cause, std::string way_out)
    : Error(format_diagnostic(location, cause, way_out)),
      location_(std::move(location)),
      cause_(std::move(cause)),
      way_out_(std::move(way_out)) {}

void internal_error(const std::string& what, const SourceLocation& location) {
  throw CompileError(location, "internal error: " + what,
                     "This is a fault in Smalti. Please report it with the kernel's source.");
}

}  // namespace smalti
