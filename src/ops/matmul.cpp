#include "ops/programs.h"

namespace smalti::ops {
namespace {

Indices oriented(const Expr& row, const Expr& column, bool transposed) {
  return transposed ? Indices{column, row} : Indices{row, column};
}

struct Matmul {
  Builder builder{"matmul"};
  Expr m = variable("m");
  Expr n = variable("n");
  Expr k = variable("k");
  Buffer a, b, c;

  explicit Matmul(const MatmulKind& kind)
      : a(strided_tensor(builder, "A", kind.type, oriented(m, k, kind.transpose_a))),
        b(strided_tensor(builder, "B", kind.type, oriented(k, n, kind.transpose_b))),
        c(builder.tensor("C", kind.result_type(), {m, n})) {}
};

}  // namespace

Function gpu_matmul(const MatmulKind& kind, const MatmulTiles& tiles) {
  Matmul p(kind);
  Builder& b = p.builder;
  b.launch(
      {ceil_div(p.n, tiles.n), ceil_div(p.m, tiles.m)}, tiles.threads, [&](const Indices& block) {
        const Buffer left = b.shared("a", kind.type, oriented(tiles.m, tiles.k, kind.transpose_a));
        const Buffer right = b.shared("b", kind.type, oriented(tiles.k, tiles.n, kind.transpose_b));
        const Buffer sums = b.fragment("c", sum_type(kind.type), {tiles.m, tiles.n});
        const Expr row = block[1] * tiles.m;
        const Expr column = block[0] * tiles.n;
        b.kernel().order.panel = 8;
        b.fill(sums, 0);
        b.pipelined(ceil_div(p.k, tiles.k), tiles.stages, [&](const Expr& step) {
          b.copy(load(p.a, oriented(row, step * tiles.k, kind.transpose_a)), left);
          b.copy(load(p.b, oriented(step * tiles.k, column, kind.transpose_b)), right);
          b.gemm(left, right, sums, {kind.transpose_a, kind.transpose_b});
        });
        b.copy(sums, load(p.c, {row, column}));
      });
  return b.finish();
}

}  // namespace smalti::ops
