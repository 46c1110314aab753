#include "ir/line_map.h"

#include <fmt/format.h>

#include <map>

#include "ir/names.h"
#include "ir/walk.h"

namespace smalti {
namespace {

/// Removes the first line from `text`, and gives it with its newline.
std::string_view take_line(std::string_view& text) {
  const size_t end = text.find('\n');
  const std::string_view first = text.substr(0, end == text.npos ? end : end + 1);
  text.remove_prefix(first.size());
  return first;
}

}  // namespace

std::string map_lines(std::string_view text, const SourceLocation& location) {
  if (!location) return std::string(text);
  const std::string directive =
      fmt::format("#line {} {}\n", location->line, to_string_literal(location->file));
  std::string mapped;
  while (!text.empty()) {
    if (!mapped.ends_with("\\\n")) mapped += directive;
    mapped += take_line(text);
  }
  return mapped;
}

std::string map_callees(std::string_view source, const Block& callers) {
  std::map<std::string, SourceLocation> calls;
  visit(callers, [&](const Stmt& stmt) {
    if (const auto* call = stmt.as<Extern>())
      calls.emplace(" " + call->function + "(", stmt.location());
  });
  std::string mapped;
  SourceLocation location;
  while (!source.empty()) {
    const std::string_view line = take_line(source);
    for (const auto& [head, place] : calls) {
      if (line[0] != ' ' && line.find(head) != line.npos) location = place;
    }
    mapped += map_lines(line, location);
  }
  return mapped;
}

}  // namespace smalti
