// Products whose first factor is 2:4 sparse.
#pragma once

#include "ir/function.h"

namespace smalti {

/// As a uint32: `count` bits of a row's metadata, from `first` on, which is a multiple of that.
Expr metadata_bits(const Gemm& gemm, const Expr& row, const Expr& first, int count);
/// A loop that puts the zeros back, into a fragment, and then the dense product.
Block as_dense_product(const Stmt& sparse, Kernel& kernel);
/// The same for all, on a target that has no sparse instructions.
Function expand_sparse_products(const Function& function);

}  // namespace smalti
