// The matrix product on a CPU: the choice of a program, and its launch.
#include <algorithm>

#include "carver/cpu_blocks.h"
#include "ops/factors.h"
#include "runtime/thread_pool.h"

namespace smalti::ops {
namespace {

using carver::CpuBlocks;
using programs::CpuProductKind;

constexpr int64_t kFewColumns = 4;

/// With the factors' pitches, and whether their rows start on cache lines.
carver::CpuProblem with_factors(carver::CpuProblem problem, const TensorView& a,
                                const TensorView& b) {
  const auto pitch = [](const TensorView& x) { return x.strides[x.rank - 2] * x.type.bytes(); };
  const auto is_aligned = [&](const TensorView& x) {
    return (reinterpret_cast<intptr_t>(x.data) | pitch(x)) % 64 == 0;
  };
  problem.a_pitch = pitch(a);
  problem.b_pitch = pitch(b);
  problem.a_is_aligned = is_aligned(a);
  problem.b_is_aligned = is_aligned(b);
  return problem;
}

Shape key_of(const CpuProductKind& kind, Shape tiles) {
  tiles.insert(tiles.end(), {code_of(kind.type), code_of(kind.result), code_of(kind.transpose_a),
                             code_of(kind.transpose_b), code_of(kind.form)});
  return tiles;
}

Shape key_of(const CpuProductKind& kind, const programs::CpuTiles& t) {
  return key_of(kind, carver::code_of(t));
}

Shape key_of(const CpuProductKind& kind, const programs::ThinTiles& t) {
  return key_of(kind, Shape{code_of(t.has_one_row), code_of(t.transposes_result)});
}

std::vector<Scalar> scalars_of(const CpuBlocks& blocks) {
  return as_scalars({blocks.rows, blocks.columns, blocks.steps});
}

}  // namespace

TensorView Operators::cpu_matmul(const Context& context, const TensorView& a, const TensorView& b,
                                 DataType result_type) {
  const Shape shape = product_shape(a, b);
  const int64_t m = with_rank(shape, 2)[0];
  const int64_t n = b.shape[1];
  const int64_t k = b.shape[0];
  if (m * n == 0) return context.allocate(shape, result_type);
  const v1::DataType type = outer_type(a.type);
  const bool is_shallow = n <= kFewColumns ? k <= 8 : k <= 6 && n >= 128 && m >= 8;
  if (k > 0 && m * n >= 4096 && is_shallow) return shallow_matmul(context, a, b, result_type);
  if (n <= m && carver::is_thin(machine_, {type, !is_transposed(b), !is_transposed(a)}, n, m, k))
    return thin_matmul(context, a, b, true, result_type);
  if (carver::is_thin(machine_, {type, is_transposed(a), is_transposed(b)}, m, n, k))
    return thin_matmul(context, a, b, false, result_type);
  // In the transposed product a large factor need not be transposed, though the result must.
  const int64_t growth = std::max(result_type.bytes() / a.type.bytes(), 1);
  const bool swapped = (is_transposed(b) && m <= 512 && 4 * m * (growth * n + k) < 3 * n * k) ||
                       (is_transposed(a) && n <= 64 && m > std::max<int64_t>(4 * n, 128) && k > n);
  return packed_matmul(context, a, b, swapped, result_type);
}

TensorView Operators::packed_matmul(const Context& context, const TensorView& a,
                                    const TensorView& b, bool swapped, DataType result_type) {
  const Shape shape = product_shape(a, b);
  const Shape flat = with_rank(shape, 2);
  const auto stored = [&](const TensorView& factor) {
    return usable(context, is_transposed(factor) ? transposed(factor) : factor, 2);
  };
  const TensorView left = stored(swapped ? b : a);
  const TensorView right = stored(swapped ? a : b);
  CpuProductKind kind{outer_type(a.type), is_transposed(swapped ? b : a) != swapped,
                      is_transposed(swapped ? a : b) != swapped, outer_type(result_type)};
  const carver::CpuProblem problem = with_factors({.kind = kind,
                                                   .m = flat[swapped ? 1 : 0],
                                                   .n = flat[swapped ? 0 : 1],
                                                   .k = b.shape[0],
                                                   .is_swapped = swapped},
                                                  left, right);
  const programs::CpuTiles tiles = packed_tiles(machine_, problem, options_.fast_math);
  const CpuBlocks blocks = packed_blocks(machine_, problem, tiles);
  if (blocks.parts > 1) kind.result = programs::sum_type(kind.type);
  const Key key{"matmul", key_of(kind, tiles)};
  const Shape by_parts{blocks.parts, flat[0], flat[1]};
  const TensorView result =
      context.allocate(blocks.parts > 1 ? by_parts : shape, inner_type(kind.result));
  launch(context, kernel(key, [&] { return programs::packed_product(kind, tiles); }),
         {left, right, reshaped(result, by_parts)}, scalars_of(blocks));
  return blocks.parts > 1
             ? finish(context, {result}, shape, {.result = outer_type(result_type)}, {})
             : result;
}

TensorView Operators::cpu_products(const Context& context, const Factors& f, DataType result_type) {
  const TensorView& b = f.weights[0];
  CpuProductKind kind{outer_type(f.a.type), false, is_transposed(b, b.rank),
                      outer_type(result_type), f.form};
  const int64_t rows = f.item_rows();
  // An expert's weight is read once whatever its rows are, so it is the mean that counts.
  const bool is_thin =
      !f.form.is_scaled() &&
      carver::is_thin(machine_, kind, f.counts != nullptr ? f.m() / f.items() : rows, f.n(), f.k());
  kind.transpose_a = !is_thin && is_transposed(f.a, f.a_rank());
  std::vector tensors{usable(context, kind.transpose_a ? transposed(f.a) : f.a, f.a_rank()),
                      usable(context, kind.transpose_b ? transposed(b) : b, b.rank)};
  carver::CpuProblem problem =
      with_factors({.kind = kind, .m = rows, .n = f.n(), .k = f.k(), .items = f.items()},
                   tensors[0], tensors[1]);
  problem.kind.type = kind.operand();
  tensors.insert(tensors.end(), f.scales.begin(), f.scales.end());
  if (f.counts != nullptr) tensors.push_back(indices(context, *f.counts));

  const CompiledFunction* compiled = nullptr;
  std::vector<Scalar> scalars;
  if (is_thin) {
    if (f.counts != nullptr) problem.m = programs::kThinRows;
    const programs::ThinTiles tiles{carver::lanes_of(machine_, kind.type), problem.m == 1};
    compiled = &kernel({"thin_matmul", key_of(kind, tiles)},
                       [&] { return programs::thin_product(kind, tiles); });
    scalars = {Scalar::from_int(kInt32, carver::thin_blocks(problem).columns)};
  } else {
    const programs::CpuTiles tiles = packed_tiles(machine_, problem, options_.fast_math);
    compiled = &kernel({"matmul", key_of(kind, tiles)},
                       [&] { return programs::packed_product(kind, tiles); });
    scalars = scalars_of(packed_blocks(machine_, problem, tiles));
  }
  const TensorView result = context.allocate(f.shape, result_type);
  tensors.push_back(reshaped(result, with_rank(f.as_stored, std::max(f.a_rank(), 3))));
  launch(context, *compiled, tensors, scalars);
  return result;
}

TensorView Operators::shallow_matmul(const Context& context, const TensorView& a,
                                     const TensorView& b, DataType result_type) {
  constexpr int64_t kLeastResults = 16384;  // In a block.
  const Shape shape = product_shape(a, b);
  const Shape flat = with_rank(shape, 2);
  const std::array factors{usable(context, a, 2), usable(context, b, 2)};
  const TensorView result = context.allocate(shape, result_type);
  const auto columns = flat[1] <= kFewColumns ? std::optional(flat[1]) : std::nullopt;
  const Key key{"shallow_matmul",
                {code_of(a.type), code_of(result_type), b.shape[0], columns.value_or(0)}};
  const CpuProductKind kind{.type = outer_type(a.type), .result = outer_type(result_type)};
  const int64_t rows =
      std::max(ceil_div(flat[0], int64_t{4} * thread_count()), kLeastResults / flat[1]);
  launch(context, kernel(key, [&] { return programs::shallow_product(kind, b.shape[0], columns); }),
         {factors[0], factors[1], reshaped(result, flat)}, {Scalar::from_int(kInt32, rows)});
  return result;
}

TensorView Operators::thin_matmul(const Context& context, const TensorView& a, const TensorView& b,
                                  bool swapped, DataType result_type) {
  const TensorView& large = swapped ? a : b;
  const TensorView thin = usable(context, swapped ? transposed(b) : a, 2);
  const TensorView stored = usable(context, is_transposed(large) ? transposed(large) : large, 2);
  CpuProductKind kind{.type = outer_type(a.type),
                      .transpose_b = is_transposed(large) != swapped,
                      .result = outer_type(result_type)};
  const Shape shape = product_shape(a, b);
  const Shape flat = with_rank(shape, 2);
  const Shape sizes{flat[swapped ? 1 : 0], flat[swapped ? 0 : 1], b.shape[0]};
  const CpuBlocks blocks = carver::thin_blocks({kind, sizes[0], sizes[1], sizes[2]});
  if (blocks.parts > 1) kind.result = programs::sum_type(kind.type);
  const Shape by_parts{blocks.parts, flat[0], flat[1]};
  const TensorView result =
      context.allocate(blocks.parts > 1 ? by_parts : shape, inner_type(kind.result));
  const programs::ThinTiles tiles{carver::lanes_of(machine_, kind.type), sizes[0] == 1,
                                  swapped && sizes[0] > 1};
  const Key key{"thin_matmul", key_of(kind, tiles)};
  const Shape seen = tiles.has_one_row ? Shape{blocks.parts, 1, sizes[1]} : by_parts;
  launch(context, kernel(key, [&] { return programs::thin_product(kind, tiles); }),
         {thin, stored, reshaped(result, seen)}, {Scalar::from_int(kInt32, blocks.columns)});
  return blocks.parts > 1
             ? finish(context, {result}, shape, {.result = outer_type(result_type)}, {})
             : result;
}

}  // namespace smalti::ops
