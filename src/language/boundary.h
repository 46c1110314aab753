// Between the public language of include/smalti, in `smalti::v1`, and the compiler's own classes.
#pragma once

#include <functional>
#include <vector>

#include "ir/builder.h"
#include "layout/layout.h"
#include "smalti/language.h"

namespace smalti {

DataType inner_type(v1::DataType type);
v1::DataType outer_type(DataType type);

/// Those of a, b and the sums, in the deepest of a warp's matrix instructions for the type; if any.
std::vector<Layout> matrix_layouts(DataType type);

using MakeProgram = std::function<v1::language::PrimFunc()>;
/// The IR of the program that `make` records. What it throws has the compiler's own class.
Function function_of(const MakeProgram& make);

/// Runs a part of a program, which adds to what another front end is building.
void record_into(Builder& builder, const std::function<void()>& part);

}  // namespace smalti

namespace smalti::v1 {

/// Throws the exception being handled again, as its public class. One without a line gets `line`.
[[noreturn]] void rethrow_in_public(const SourceLocation& line);

template <typename Work>
decltype(auto) in_public(const Work& work, const SourceLocation& line = {}) {
  try {
    return work();
  } catch (...) {
    rethrow_in_public(line);
  }
}

namespace language::detail {

struct BufferState {
  smalti::Buffer buffer;
};

struct FunctionState {
  Function function;
  std::vector<int> outputs;
};

struct LayoutState {
  smalti::Layout layout;
};

struct ValueState {
  Expr expr;
  /// A C++ float: a float32, unless it meets a float64 or is converted.
  bool is_literal = false;
  int64_t epoch = 0;  ///< When it was made.
  Line line{};        ///< Of an element.
};

struct Access {
  static const ValueState& of(const Value& value) { return *value.state_; }
  static const smalti::Buffer& of(const Buffer& buffer);
  static const FunctionState& of(const PrimFunc& function) { return *function.state_; }
  static const smalti::Layout& of(const layout::Layout& layout) { return layout.state_->layout; }
  static Line line_of(const Region& region) { return region.line; }
  static Slice slice_of(const Region& region);

  static Value value(ValueState state) {
    return Value(std::make_shared<const ValueState>(std::move(state)));
  }
  static Element element(const Value& load) { return Element(load); }
  static Buffer buffer(smalti::Buffer buffer) {
    return Buffer(std::make_shared<const BufferState>(BufferState{std::move(buffer)}));
  }
  static PrimFunc function(FunctionState state) {
    return PrimFunc(std::make_shared<const FunctionState>(std::move(state)));
  }
  static v1::layout::Layout layout(smalti::Layout layout) {
    return v1::layout::Layout(std::make_shared<const LayoutState>(LayoutState{std::move(layout)}));
  }
};

}  // namespace language::detail
}  // namespace smalti::v1
