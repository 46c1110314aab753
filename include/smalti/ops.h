// Ready-made operators, as docs/operators.md describes them. Each runs where its tensors are, and
// returns a new dense tensor.
#pragma once

#include <array>
#include <optional>
#include <utility>

#include "smalti/tensor.h"

#pragma GCC visibility push(default)
namespace smalti::v1::ops {

struct ProductOptions {
  std::optional<Tensor> a_scale{};
  std::optional<Tensor> b_scale{};
  std::optional<DataType> out_dtype{};
};

Tensor matmul(const Tensor& a, const Tensor& b, const ProductOptions& options = {});
/// `w` is (experts, k, n), and `counts` has an int32 for each: the rows of `x` that it takes.
Tensor grouped_matmul(const Tensor& x, const Tensor& w, const Tensor& counts,
                      const ProductOptions& options = {});

struct AttentionOptions {
  bool causal = false;
  std::optional<double> scale{};
  /// How many keys a query sees on the left and on the right of its own. -1 is all.
  std::array<int64_t, 2> window{-1, -1};
  double softcap = 0;
  std::optional<Tensor> sinks{};
};

/// Of (batch, heads, length, size).
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, bool causal = false);
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v,
                 const AttentionOptions& options);
/// The result, and the logarithm of each query's sum of exponentials.
std::pair<Tensor, Tensor> attention_with_lse(const Tensor& q, const Tensor& k, const Tensor& v,
                                             const AttentionOptions& options = {});
/// The gradients of q, k, v and any sinks.
std::vector<Tensor> attention_backward(const Tensor& q, const Tensor& k, const Tensor& v,
                                       const Tensor& out, const Tensor& lse, const Tensor& grad_out,
                                       const AttentionOptions& options = {});
/// The last three tensors are int32.
Tensor paged_attention(const Tensor& q, const Tensor& k_pages, const Tensor& v_pages,
                       const Tensor& page_table, const Tensor& query_starts, const Tensor& lengths,
                       const AttentionOptions& options = {.causal = true});

Tensor softmax(const Tensor& x);
Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps = 1e-6);
Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps = 1e-5);

}  // namespace smalti::v1::ops
#pragma GCC visibility pop
