#include "cuda/tiles/split_factors.h"

#include "cost/gpu_products.h"
#include "passes/tile_loops.h"

namespace smalti::cuda {

Block FactorSplitter::start() const {
  if (!is_unfit_.defined()) return {};
  const SourceLocation& at = state_.kernel.location;
  return {Stmt(at, Store{left_over_, int_constant(kUInt32, 0)}),
          Stmt(at, Store{largest_, float_constant(kFloat32, 0)}),
          Stmt(at, Fill{Region::whole(is_unfit_->buffer), int_constant(kInt32, 0)})};
}

FactorSplitter::Parts FactorSplitter::parts_of(const Stmt& stmt, const Region& factor, Scope scope,
                                               Block& out) {
  const Shape shape(factor.extents.end() - 2, factor.extents.end());
  const auto tile = [&](DataType type, Scope where) {
    return Region::whole(state_.kernel.allocate(factor.buffer()->name + "_part", type, where, shape,
                                                stmt.location()));
  };
  const auto each = [&](const std::function<Store(const std::vector<Expr>&)>& store) {
    out.push_back(parallel_loop(stmt.location(), shape, [&](const std::vector<Expr>& point) {
      return Block{stmt.with(store(point))};
    }));
  };
  const Region rest = tile(kFloat32, Scope::Fragment);
  each([&](const auto& at) { return Store{rest.at(at), load(factor.at(at[0], at[1], false))}; });
  each([&](const auto& at) {
    return Store{largest_, maximum(load(largest_), apply(Op::Abs, {load(rest.at(at))}))};
  });
  Parts parts;
  for (Region& part : parts) {
    const Region held = part = tile(kBFloat16, Scope::Fragment);
    each([&](const auto& at) { return Store{held.at(at), cast(kBFloat16, load(rest.at(at)))}; });
    each([&](const auto& at) {
      return Store{rest.at(at), load(rest.at(at)) - cast(kFloat32, load(held.at(at)))};
    });
    if (scope == Scope::Fragment) continue;
    part = tile(kBFloat16, scope);
    each([&](const auto& at) { return Store{part.at(at), load(held.at(at))}; });
  }
  each([&](const auto& at) {
    return Store{left_over_, load(left_over_) | reinterpret(kUInt32, load(rest.at(at)))};
  });
  return parts;
}

Block FactorSplitter::add_chunk(const Stmt& stmt, const Gemm& chunk) {
  Block out;
  const Parts a = parts_of(stmt, chunk.a, Scope::Fragment, out);
  const Parts b = parts_of(stmt, chunk.b, Scope::Shared, out);
  const Expr is_odd = ne(load(left_over_), 0) || load(largest_) > float_constant(kFloat32, 0x1p60);
  out.push_back(stmt.with(If{is_odd, {stmt.with(Atomic{AtomicOp::Or, is_unfit_, 1})}}));
  const Expr is_unfit = variable("is_unfit", kBool);
  out.push_back(stmt.with(Let{is_unfit, ne(load(is_unfit_), 0)}));

  const Shape shape{chunk.m(), chunk.n()};
  Gemm exact = chunk;
  exact.c = Region::whole(state_.kernel.allocate(chunk.c.buffer()->name + "_step", kFloat32,
                                                 Scope::Fragment, shape, stmt.location()));
  exact.clear = bool_constant(true);
  Block products;
  for (const auto& [of_a, of_b] : {std::pair{2, 0}, {0, 2}, {1, 1}, {1, 0}, {0, 1}, {0, 0}}) {
    Gemm product = exact;
    std::tie(product.a, product.b) = std::pair(a[of_a], b[of_b]);
    product.clear = bool_constant(products.empty());
    products.push_back(stmt.with(product));
  }
  out.push_back(stmt.with(If{!is_unfit, products, {stmt.with(exact)}}));
  out.push_back(parallel_loop(stmt.location(), shape, [&](const std::vector<Expr>& point) {
    const Expr sum = chunk.c.at(point[0], point[1], false);
    const Expr term = load(exact.c.at(point));
    return Block{stmt.with(Store{sum, select(chunk.clear, term, load(sum) + term)})};
  }));
  return out;
}

Block FactorSplitter::split(const Stmt& stmt) {
  const auto one = [&](const char* name, DataType type, Scope scope) {
    return address(state_.kernel.allocate(name, type, scope, {1}, stmt.location()), {0});
  };
  if (!is_unfit_.defined()) {
    left_over_ = one("left_over", kUInt32, Scope::Local);
    largest_ = one("largest", kFloat32, Scope::Local);
    is_unfit_ = one("is_unfit", kInt32, Scope::Shared);
  }
  const Gemm& gemm = *stmt.as<Gemm>();
  const int64_t depth = cost::depth_of_parts(gemm);
  if (depth == gemm.k()) return add_chunk(stmt, gemm);
  const Expr step = variable("step");
  const auto slice = [&](const Region& region, bool k_is_last) {
    return region.slice(region.buffer()->rank() - (k_is_last ? 1 : 2), step * depth, depth);
  };
  Gemm chunk = gemm;
  chunk.a = slice(gemm.a, !gemm.transpose_a);
  chunk.b = slice(gemm.b, gemm.transpose_b);
  chunk.clear = gemm.clear && eq(step, 0);
  return {stmt.with(For{step, gemm.k() / depth, add_chunk(stmt, chunk), LoopKind::Rolled})};
}

}  // namespace smalti::cuda
