// What sets a product apart from one plain a × b: many products in one call, and scales for parts
// of its factors. The programs for a GPU and for a CPU share it.
#pragma once

#include "programs/program.h"

namespace smalti::programs {

enum class Batching : uint8_t {
  None,
  /// a, b and c have two leading axes. One of size 1 in a or b serves the whole of c's.
  Batches,
  /// b has a leading axis of experts, each of which takes some rows of a and c.
  Experts,
};

/// The side of a block that has one scale.
inline constexpr int64_t kScaleBlock = 128;

/// A factor's scales are float32, with any strides. They have c's leading axes or b's experts, then
/// one along a's rows or b's columns, then one along k.
struct Scaling {
  int64_t span = 1;       ///< The rows of a, or columns of b, that share a scale: 1 or kScaleBlock.
  bool by_depth = false;  ///< Each kScaleBlock of k has its own.
};

struct ProductForm {
  Batching batching = Batching::None;
  std::optional<Scaling> a_scale, b_scale;

  bool is_scaled() const { return a_scale || b_scale; }
  bool is_scaled_by_depth() const {
    return (a_scale && a_scale->by_depth) || (b_scale && b_scale->by_depth);
  }
  bool is_plain() const { return batching == Batching::None && !is_scaled(); }
};

/// The leading axes of a product's tensors, and their scales.
class ProductItems {
 public:
  explicit ProductItems(const ProductForm& form);

  /// Whole shapes, given those of the matrices.
  Extents a_shape(const Extents& matrix) const { return joined(a_axes_, matrix); }
  Extents b_shape(const Extents& matrix) const { return joined(b_axes_, matrix); }
  Extents c_shape(const Extents& matrix) const { return joined(c_axes_, matrix); }
  /// The products in a batch, or 1.
  Value count() const { return c_axes_.empty() ? 1 : c_axes_[0] * c_axes_[1]; }
  Value experts() const { return b_axes_.at(0).value; }
  /// Declares the parameters [a's scales] and [b's scales].
  void declare_scales();

  /// Makes all that follows be about that product of the batch, or that expert.
  void enter(const Value& item);
  Extents in_a(const Extents& index) const { return joined(a_place_, index); }
  Extents in_b(const Extents& index) const { return joined(b_place_, index); }
  Extents in_c(const Extents& index) const { return joined(c_place_, index); }
  /// `block` counts blocks of k, and matters only for scales that go by depth.
  Value a_scale(const Value& row, const Value& block) const;
  Value b_scale(const Value& column, const Value& block) const;

 private:
  ProductForm form_;
  Extents a_axes_, b_axes_, c_axes_;
  Extents a_place_, b_place_, c_place_;
  Buffer a_scales_, b_scales_;
};

}  // namespace smalti::programs
