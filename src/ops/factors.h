// The tensors of a product that has batches, experts or scales, as its programs take them.
#pragma once

#include <algorithm>
#include <cmath>

#include "ops/calls.h"

namespace smalti::ops {

struct Operators::Factors {
  programs::ProductForm form;
  TensorView a;                     ///< (..., k), or with the two axes of batches.
  std::vector<TensorView> weights;  ///< Each (k, n), or with those axes, or that of experts.
  std::vector<TensorView> scales;
  const TensorView* counts = nullptr;
  Shape shape;      ///< Of the result,
  Shape as_stored;  ///< and as a program sees that.

  /// Of a, once any other leading axes are merged with its rows.
  int a_rank() const { return static_cast<int>(as_stored.size()); }
  int64_t m() const { return as_stored.rbegin()[1]; }
  int64_t n() const { return as_stored.back(); }
  int64_t k() const { return length_of(a); }
  /// The products in a batch, or the most experts that may have rows.
  int64_t items() const {
    return counts != nullptr ? std::min(counts->shape[0], m()) : product(as_stored) / (m() * n());
  }
  /// The rows of each. Tokens are routed at random, so tiles are chosen for more than the mean.
  int64_t item_rows() const {
    if (counts == nullptr) return m();
    const double mean = real(m()) / real(items());
    return std::min(static_cast<int64_t>(mean + 2 * std::sqrt(mean)), m());
  }
};

}  // namespace smalti::ops
