// Ready-made operators, as docs/operators.md describes them. Each runs where its tensors are, and
// returns a new dense tensor.
#pragma once

#include "smalti/tensor.h"

#pragma GCC visibility push(default)
namespace smalti::v1::ops {

Tensor matmul(const Tensor& a, const Tensor& b);
/// Of (batch, heads, length, size).
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, bool causal = false);
Tensor softmax(const Tensor& x);
Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps = 1e-6);
Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps = 1e-5);

}  // namespace smalti::v1::ops
#pragma GCC visibility pop
