// Lowered kernels written by hand, so that the emulator is tested apart from the compiler.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "emulate/emulator.h"

namespace smalti {

class LoweredKernel {
 public:
  explicit LoweredKernel(int threads) {
    kernel.name = "kernel";
    kernel.threads = threads;
    kernel.thread = thread;
    kernel.block = {block, variable("by"), variable("bz")};
  }

  /// A tensor over `values`, which must outlive the kernel.
  template <typename T>
  Buffer tensor(const std::string& name, DataType type, std::vector<T>& values) {
    return tensor(name, type, values.data(), std::ssize(values));
  }
  Buffer tensor(const std::string& name, DataType type, void* data, int64_t size) {
    Buffer buffer = make_tile(name, type, Scope::Global, {size});
    function_.parameters.push_back({.tensor = buffer});
    kernel.launch.tensors.push_back(buffer);
    call_.tensors.push_back(data);
    return buffer;
  }

  Buffer shared(const std::string& name, DataType type, int64_t size) {
    Buffer tile = kernel.allocate(name, type, Scope::Shared, {size});
    kernel.launch.shared_offsets[tile] = kernel.launch.shared_bytes;
    kernel.launch.shared_bytes += round_up(size * type.bytes(), 1024);
    return tile;
  }

  Buffer local(const std::string& name, DataType type, int64_t size) {
    return kernel.allocate(name, type, Scope::Local, {size});
  }

  /// The Address of a map of a dense matrix. Sizes are given innermost first.
  Expr map(const Buffer& matrix, const Shape& sizes, const Shape& box, int swizzle) {
    const Buffer handle = make_tile("map", kUInt8, Scope::Parameter, {128});
    kernel.launch.tensor_maps.push_back(
        {handle, matrix, to_exprs(sizes), {sizes[0] * matrix->type.bytes()}, box, swizzle});
    return address(handle, {0});
  }

  /// Each statement gets the next line of "kernel.py".
  template <typename T>
  Stmt at_next_line(T op) {
    return {std::make_shared<SourceLine>(SourceLine{"kernel.py", ++line_}), std::move(op)};
  }
  Stmt store(const Buffer& buffer, const Expr& index, const Expr& value) {
    return at_next_line(Store{address(buffer, {index}), cast(buffer->type, value)});
  }
  Stmt issue(const std::string& name, std::vector<Expr> operands = {}) {
    return at_next_line(Issue{instruction_named(name), std::move(operands)});
  }
  Stmt when(const Expr& condition, Block body, Block otherwise = {}) {
    return at_next_line(If{condition, std::move(body), std::move(otherwise)});
  }
  Stmt loop(const Expr& counter, const Expr& extent, Block body) {
    return at_next_line(For{counter, extent, std::move(body)});
  }
  Stmt barrier() { return issue("bar.sync", {0, kernel.threads}); }

  Function function(Block body) const {
    Function function = function_;
    function.kernels = {kernel};
    function.kernels[0].body = std::move(body);
    return function;
  }

  std::vector<emulate::Traffic> run(Block body) const {
    const auto emulator = emulate::compile(function(std::move(body)), gpu_machine("sm_90a"));
    emulator->run(call_);
    return emulator->traffic();
  }

  /// The message of the fault that the body has, or "".
  std::string fault(Block body) const {
    try {
      run(std::move(body));
    } catch (const CheckError& error) {
      return error.what();
    }
    return "";
  }

  Kernel kernel;
  Expr thread = variable("thread");
  Expr block = variable("block");

 private:
  Function function_;
  Call call_;
  int line_ = 0;
};

inline testing::AssertionResult mentions(const std::string& message,
                                         const std::vector<std::string>& parts) {
  for (const std::string& part : parts) {
    if (message.find(part) == std::string::npos) {
      return testing::AssertionFailure() << "\"" << part << "\" is not in \"" << message << "\"";
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace smalti
