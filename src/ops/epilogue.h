// What becomes of a product's sums on their way to the result.
#pragma once

#include "ir/builder.h"

namespace smalti::ops {

enum class Activation : uint8_t { None, Relu, Gelu, GeluTanh, Silu };

/// "relu", "gelu", "gelu_tanh" or "silu". Any other name is an ArgumentError.
Activation activation_named(std::string_view name);

/// result = activation(scale × sums + bias), times a second product's sums if it is gated.
struct Epilogue {
  DataType result;
  std::optional<DataType> bias;
  bool scaled = false;
  Activation activation = Activation::None;
  bool gated = false;

  bool only_casts() const { return !bias && !scaled && activation == Activation::None && !gated; }
  /// Tells it from every other.
  int64_t code() const;
};

/// An epilogue's part of a program. It adds the parameters (bias) and (scale), where there are
/// such.
class EpilogueBuilder {
 public:
  EpilogueBuilder(Builder& builder, const Epilogue& epilogue, DataType sum, const Expr& columns);

  /// Loads what a block needs for `count` columns from `first` on.
  void fetch(const Expr& first, int64_t count);
  /// `column` counts from the first that was fetched.
  Expr value(const Expr& sum, const Expr& column, const Expr& gated_sum = {}) const;

 private:
  Builder& builder_;
  Epilogue epilogue_;
  DataType type_;  ///< In which it is computed.
  Buffer bias_;
  Buffer bias_tile_;
  Expr scale_;
};

/// (sums, [gated sums], result, [bias], [scale]): adds the parts of sums of (parts, m, n), and
/// applies the epilogue.
Function finish_sums(DataType sum, const Epilogue& epilogue, bool on_gpu);

}  // namespace smalti::ops
