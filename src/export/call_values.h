// What an exported library works out from a call's scalars. It is compiled as a small CPU kernel,
// so that the arithmetic is the language's own.
#pragma once

#include <string>
#include <vector>

#include "cpu/native_library.h"
#include "driver/compile.h"

namespace smalti::exported {

class CallValues {
 public:
  /// Starts with the function's requirements, those on its sizes, and the bytes of its tensors.
  /// `scalars` are the function's, and then any that the library adds.
  CallValues(const CanonicalFunction& canonical, std::vector<Expr> scalars);

  void require(const Expr& condition, const std::string& message);
  void align(const Buffer& tensor, int bytes);
  /// The next number that the library reads.
  void add(const Expr& value) { values_.push_back(value); }

  /// Defines `smalti_values`, for any CPU of the architecture.
  cpu::NativeFile source(const std::string& architecture) const;
  /// Defines `kProgram`, a standalone::Program.
  std::string description() const;

 private:
  const CanonicalFunction& canonical_;
  std::vector<Expr> scalars_;
  std::vector<Expr> conditions_;
  std::vector<std::string> messages_;
  std::vector<Expr> values_;
  BufferMap<int> alignments_;
};

}  // namespace smalti::exported
