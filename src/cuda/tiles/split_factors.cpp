#include "cuda/tiles/split_factors.h"

#include <numeric>

#include "cost/gpu_products.h"
#include "ir/walk.h"
#include "passes/access.h"
#include "passes/tile_loops.h"

namespace smalti::cuda {
namespace {

/// With only so many steps of k, from `first` on.
Gemm sliced(Gemm gemm, const Expr& first, int64_t depth) {
  const auto slice = [&](const Region& region, bool k_is_last) {
    return region.slice(region.buffer()->rank() - (k_is_last ? 1 : 2), first, depth);
  };
  gemm.a = slice(gemm.a, !gemm.transpose_a);
  gemm.b = slice(gemm.b, gemm.transpose_b);
  return gemm;
}

}  // namespace

Block FactorSplitter::start() const {
  if (!is_unfit_.defined()) return {};
  const SourceLocation& at = state_.kernel.location;
  return {Stmt(at, Store{left_over_, int_constant(kUInt32, 0)}),
          Stmt(at, Store{largest_, float_constant(kFloat32, 0)}),
          Stmt(at, Fill{Region::whole(is_unfit_->buffer), int_constant(kInt32, 0)})};
}

int FactorSplitter::parts_needed(const Buffer& factor) const {
  int parts = factor->scope == Scope::Fragment ? 1 : 3;
  visit(state_.kernel.body, [&](const Stmt& stmt) {
    if (!own_effects(stmt).writes.contains(factor)) return;
    const auto* copy = stmt.as<Copy>();
    const auto* store = stmt.as<Store>();
    DataType from = copy != nullptr ? copy->source.type() : kFloat32;
    if (store != nullptr && store->value.op() == Op::Cast) from = store->value.arg(0).type();
    parts = std::max(parts, from == kBFloat16 ? 1 : from == kFloat16 ? 2 : 3);
  });
  return parts;
}

std::vector<Region> FactorSplitter::parts_of(const Stmt& stmt, const Region& factor, Scope scope,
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
  if (factor.type() == kBFloat16) {
    each([&](const auto& at) {
      const Expr value = cast(kFloat32, load(factor.at(at[0], at[1], false)));
      return Store{largest_, maximum(load(largest_), apply(Op::Abs, {value}))};
    });
    return {factor};
  }
  const Region rest = tile(kFloat32, Scope::Fragment);
  each([&](const auto& at) { return Store{rest.at(at), load(factor.at(at[0], at[1], false))}; });
  each([&](const auto& at) {
    return Store{largest_, maximum(load(largest_), apply(Op::Abs, {load(rest.at(at))}))};
  });
  std::vector<Region> parts(parts_needed(factor.buffer()));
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

Block FactorSplitter::add_chunk(const Stmt& stmt, const Gemm& chunk, int64_t depth,
                                const Select& select) {
  Block out;
  const bool holds_b = cost::holds_parts_of_b(chunk);
  const std::vector<Region> a = parts_of(stmt, chunk.a, Scope::Fragment, out);
  const std::vector<Region> b =
      parts_of(stmt, chunk.b, holds_b ? Scope::Fragment : Scope::Shared, out);
  const Expr is_odd = ne(load(left_over_), 0) || load(largest_) > float_constant(kFloat32, 0x1p60);
  out.push_back(stmt.with(If{is_odd, {stmt.with(Atomic{AtomicOp::Or, is_unfit_, 1})}}));
  const Expr is_unfit = variable("is_unfit", kBool);
  out.push_back(stmt.with(Let{is_unfit, ne(load(is_unfit_), 0)}));

  const Shape shape{chunk.m(), chunk.n()};
  Gemm exact = chunk;
  exact.c = Region::whole(state_.kernel.allocate(chunk.c.buffer()->name + "_step", kFloat32,
                                                 Scope::Fragment, shape, stmt.location()));
  exact.clear = bool_constant(true);
  if (holds_b) exact.policy = WarpPolicy::FullCol;
  const auto add_step = [&](const Expr& clears) {
    return parallel_loop(stmt.location(), shape, [&](const std::vector<Expr>& point) {
      const Expr sum = chunk.c.at(point[0], point[1], false);
      const Expr term = load(exact.c.at(point));
      return Block{stmt.with(Store{sum, smalti::select(clears, term, load(sum) + term)})};
    });
  };
  Block products;
  for (int64_t first = 0; first < chunk.k(); first += depth) {
    if (first > 0)
      products.push_back(add_step(first == depth ? chunk.clear : bool_constant(false)));
    Gemm product = exact;
    for (const auto& [of_a, of_b] : {std::pair{2, 0}, {0, 2}, {1, 1}, {1, 0}, {0, 1}, {0, 0}}) {
      if (of_a >= std::ssize(a)) continue;
      std::tie(product.a, product.b) = std::pair(a[of_a], b[of_b]);
      // The whole parts get their layouts from a product of the whole, which is not kept.
      Block unused;
      if (first == 0 && depth < chunk.k()) select(stmt.with(product), unused);
      select(stmt.with(sliced(product, first, depth)), products);
      product.clear = bool_constant(false);
    }
  }
  Block scalars;
  select(stmt.with(exact), scalars);
  out.push_back(stmt.with(If{!is_unfit, products, scalars}));
  out.push_back(add_step(depth < chunk.k() ? chunk.clear && is_unfit : chunk.clear));
  return out;
}

Block FactorSplitter::split(const Stmt& stmt, bool in_loop, const Select& select) {
  const auto one = [&](const char* name, DataType type, Scope scope) {
    return address(state_.kernel.allocate(name, type, scope, {1}, stmt.location()), {0});
  };
  if (!is_unfit_.defined()) {
    left_over_ = one("left_over", kUInt32, Scope::Local);
    largest_ = one("largest", kFloat32, Scope::Local);
    is_unfit_ = one("is_unfit", kInt32, Scope::Shared);
  }
  const Gemm& gemm = *stmt.as<Gemm>();
  // A long sum has its error from adding the steps, and a short one from within them.
  const bool is_long = in_loop && !gemm.clear.is_int(1);
  const int64_t summed = std::gcd(gemm.k(), cost::kLongestPartsSum / (is_long ? 1 : 2));
  const int64_t depth = cost::depth_of_parts(gemm);
  if (depth == gemm.k()) return add_chunk(stmt, gemm, summed, select);
  const Expr step = variable("step");
  Gemm chunk = sliced(gemm, step * depth, depth);
  chunk.clear = gemm.clear && eq(step, 0);
  return {stmt.with(
      For{step, gemm.k() / depth, add_chunk(stmt, chunk, summed, select), LoopKind::Rolled})};
}

}  // namespace smalti::cuda
