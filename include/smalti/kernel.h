// Compiling a function, and calling it.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "smalti/language.h"
#include "smalti/tensor.h"

#pragma GCC visibility push(default)
namespace smalti::v1 {

/// As those of smalti.compile in Python.
struct CompileOptions {
  std::string target = "auto";
  bool fast_math = false;
  bool mix = true;
  bool line_info = false;
};

/// Several threads may call one at once.
class Kernel {
 public:
  using Argument = std::variant<Tensor, int64_t, double, bool>;

  /// Takes the function's tensors and scalars, and returns those that it made with T::empty.
  std::vector<Tensor> call(const std::vector<Argument>& arguments) const;
  template <typename... Arguments>
  std::vector<Tensor> operator()(const Arguments&... arguments) const {
    return call({Argument(arguments)...});
  }

  std::string target() const;
  std::string source() const;
  /// What the compiler decided, a line for each decision or warning.
  std::string explain() const;
  /// Writes a library such as "out/libgemm.so" that runs without Smalti. Returns its header's path.
  std::string export_library(const std::string& path) const;

 private:
  friend Kernel compile(const language::PrimFunc&, const CompileOptions&);
  struct State;
  explicit Kernel(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

Kernel compile(const language::PrimFunc& function, const CompileOptions& options = {});

}  // namespace smalti::v1
#pragma GCC visibility pop
