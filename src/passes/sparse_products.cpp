#include "passes/sparse_products.h"

#include "ir/walk.h"
#include "passes/tile_loops.h"

namespace smalti {

Expr metadata_bits(const Gemm& gemm, const Expr& row, const Expr& first, int count) {
  const int bits = gemm.metadata.type().bits;
  const DataType wide = bits > 32 ? kUInt64 : kUInt32;
  const auto word = [&](int next) {
    const Expr element = gemm.metadata.at(row, first / bits + next, gemm.transpose_metadata);
    return cast(wide, cast(DataType::unsigned_integer(bits), load(element)));
  };
  Expr all = count < bits ? word(0) >> cast(wide, first % bits) : word(0);
  for (int next = 1; next * bits < count; ++next)
    all = all | word(next) << int_constant(wide, int64_t{next} * bits);
  return cast(kUInt32, all) & int_constant(kUInt32, (1 << count) - 1);
}

Block as_dense_product(const Stmt& sparse, Kernel& kernel) {
  const Gemm& gemm = *sparse.as<Gemm>();
  const DataType type = gemm.a.type();
  const Shape shape{gemm.m(), gemm.k()};
  const int64_t size = gemm.sparse_group();
  Gemm dense = gemm;
  dense.a =
      Region::whole(kernel.allocate("dense", type, Scope::Fragment, shape, sparse.location()));
  dense.transpose_a = dense.transpose_metadata = false;
  dense.metadata = {};
  const Stmt expansion = parallel_loop(sparse.location(), shape, [&](const std::vector<Expr>& at) {
    const Expr group = at[1] / size;
    const Expr places = variable("places");
    Block body{sparse.with(Let{places, cast(kInt32, metadata_bits(gemm, at[0], group * 4, 4))})};
    Expr value = constant({type, 0});
    for (int64_t which = size / 2 - 1; which >= 0; --which) {
      const Expr kept = variable("kept", type);
      const Expr element = gemm.a.at(at[0], group * (size / 2) + which, gemm.transpose_a);
      body.push_back(sparse.with(Let{kept, load(element)}));
      value = select(eq(places / (1 << 2 * which) % 4, at[1] % size * (4 / size)), kept, value);
    }
    body.push_back(sparse.with(Store{dense.a.at(at), value}));
    return body;
  });
  return {expansion, sparse.with(dense)};
}

Function expand_sparse_products(const Function& function) {
  Function result = function;
  for (Kernel& kernel : result.kernels) {
    const Block body = kernel.body;
    kernel.body = rewrite(body, [&](const Stmt& stmt, Block& out) {
      const auto* gemm = stmt.as<Gemm>();
      if (gemm == nullptr || !gemm->is_sparse()) return out.push_back(stmt);
      append(out, as_dense_product(stmt, kernel));
    });
  }
  return result;
}

}  // namespace smalti
