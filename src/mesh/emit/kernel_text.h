// What the printers of a core's three kernels share: the circular buffers' numbers, names, and the
// integers and conditions that a core's processors compute.
#pragma once

#include <fmt/format.h>

#include "ir/names.h"
#include "mesh/plan/program.h"

namespace smalti::mesh {

[[noreturn]] void refuse_to_emit(const SourceLocation& location, const std::string& cause,
                                 const std::string& way_out);

/// As metalium/pages.h spells it.
std::string name_of(Format format);

/// A kernel's circular buffers: one for each transfer, then one for the private tiles of each
/// format, of which only the memory is used, and last the token of Units.
class Buffers {
 public:
  struct Place {
    int buffer = 0;
    Expr first;
  };

  explicit Buffers(const Program& program);

  const Place& place(const Buffer& tile) const { return places_.at(tile); }
  size_t token() const { return entries_.size() - 1; }
  std::string table() const;

 private:
  struct Entry {
    int64_t squares = 0;
    Format format;
  };

  std::vector<Entry> entries_;
  BufferMap<Place> places_;
};

class KernelText {
 public:
  KernelText(const Program& program, const Buffers& buffers)
      : program(program), buffers(buffers), location(program.flow->kernel.location) {}

  template <typename... Arguments>
  void line(fmt::format_string<Arguments...> format, Arguments&&... values) {
    out += std::string(2 * depth_, ' ') + fmt::format(format, std::forward<Arguments>(values)...) +
           '\n';
  }
  void nested(const std::string& head, const std::function<void()>& body);
  void loop(const Expr& counter, const Expr& count, const std::function<void()>& body);

  std::string index(const Expr& expr);
  std::string simple(const Expr& expr) { return index(Analyzer().simplify(expr)); }

  const Program& program;
  const Buffers& buffers;
  SourceLocation location;  ///< For errors.
  NameTable names{"_"};
  std::string out;

 private:
  size_t depth_ = 1;
};

}  // namespace smalti::mesh
