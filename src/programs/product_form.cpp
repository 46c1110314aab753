#include "programs/product_form.h"

namespace smalti::programs {
namespace {

Buffer scale_tensor(const std::string& name, size_t rank) {
  Extents shape;
  Extents strides;
  for (size_t axis = 0; axis < rank; ++axis) {
    shape.emplace_back(T::dynamic(name + "_size" + std::to_string(axis)));
    strides.emplace_back(T::dynamic(name + "_stride" + std::to_string(axis), T::int64));
  }
  return T::StridedTensor(name, shape, strides, T::float32);
}

Value scale_at(const Buffer& scales, const Scaling& scaling, const Extents& place,
               const Value& along, const Value& block) {
  return scales.at(joined(place, {along / scaling.span, scaling.by_depth ? block : 0}));
}

}  // namespace

ProductItems::ProductItems(const ProductForm& form) : form_(form) {
  if (form.batching == Batching::Experts) b_axes_ = {T::dynamic("experts")};
  if (form.batching != Batching::Batches) return;
  a_axes_ = {T::dynamic("a_outer"), T::dynamic("a_inner")};
  b_axes_ = {T::dynamic("b_outer"), T::dynamic("b_inner")};
  c_axes_ = {T::dynamic("outer"), T::dynamic("inner")};
}

void ProductItems::declare_scales() {
  if (form_.a_scale) a_scales_ = scale_tensor("A_scales", a_axes_.size() + 2);
  if (form_.b_scale) b_scales_ = scale_tensor("B_scales", b_axes_.size() + 2);
}

void ProductItems::enter(const Value& item) {
  if (form_.batching == Batching::Experts) b_place_ = {item};
  if (form_.batching != Batching::Batches) return;
  c_place_ = {T::let("outer_item", item / c_axes_[1]), T::let("inner_item", item % c_axes_[1])};
  const auto within = [&](const Extents& axes) {
    return Extents{T::min(c_place_[0], axes[0] - 1), T::min(c_place_[1], axes[1] - 1)};
  };
  a_place_ = within(a_axes_);
  b_place_ = within(b_axes_);
}

Value ProductItems::a_scale(const Value& row, const Value& block) const {
  return scale_at(a_scales_, form_.a_scale.value(), c_place_, row, block);
}

Value ProductItems::b_scale(const Value& column, const Value& block) const {
  return scale_at(b_scales_, form_.b_scale.value(), c_place_.empty() ? b_place_ : c_place_, column,
                  block);
}

}  // namespace smalti::programs
