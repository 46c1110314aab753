#include <map>
#include <regex>
#include <string>

#include "ir/walk.h"
#include "passes/canonical.h"

namespace smalti {
namespace {

/// A bit for each parameter that points to constants in every definition of the function.
uint64_t constant_parameters(const std::string& source, std::string name) {
  name = name.substr(0, name.find('<'));
  name = name.substr(name.rfind(':') + 1);
  if (name.empty() || name.find_first_of(" ,>.") != std::string::npos) return 0;
  // The types of the parameters have no parentheses or templates.
  const std::regex definition("\\b" + name + R"(\s*\(([^()<>;]{0,400})\)\s*\{)");
  static const std::regex kPointsToConstants(R"([^*]*\bconst\b[^*]*\*[^*]*)");
  uint64_t common = 0;
  bool is_first = true;
  for (size_t at = source.find(name); at != std::string::npos; at = source.find(name, at + 1)) {
    std::smatch found;
    const auto flags =
        std::regex_constants::match_continuous |
        (at > 0 ? std::regex_constants::match_prev_avail : std::regex_constants::match_default);
    if (!std::regex_search(source.begin() + static_cast<ptrdiff_t>(at), source.end(), found,
                           definition, flags)) {
      continue;
    }
    const std::string list = found[1].str() + ",";
    uint64_t own = 0;
    for (size_t start = 0, place = 0; start < list.size() && place < 64; ++place) {
      const size_t end = list.find(',', start);
      if (std::regex_match(list.substr(start, end - start), kPointsToConstants))
        own |= uint64_t{1} << place;
      start = end + 1;
    }
    common = is_first ? own : common & own;
    is_first = false;
  }
  return common;
}

}  // namespace

Function find_read_only_pointers(const Function& function) {
  std::string source;
  for (const Kernel& kernel : function.kernels) source += kernel.imported_source;
  if (source.empty()) return function;
  Function result = function;
  std::map<std::string, uint64_t> known;
  for (Kernel& kernel : result.kernels) {
    kernel.body = rewrite(kernel.body, [&](const Stmt& stmt, Block& out) {
      if (stmt.kind() != StmtKind::Extern) return out.push_back(stmt);
      Extern call = *stmt.as<Extern>();
      const auto [entry, is_new] = known.try_emplace(call.function);
      if (is_new) entry->second = constant_parameters(source, call.function);
      call.read_only = entry->second;
      out.push_back(stmt.with(call));
    });
  }
  return result;
}

}  // namespace smalti
