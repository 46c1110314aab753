// The matrix product on a CPU: the choice of a program, and its launch.
#include <algorithm>

#include "ops/calls.h"
#include "ops/cpu_blocks.h"
#include "runtime/thread_pool.h"

namespace smalti::ops {
namespace {

constexpr int64_t kFewColumns = 4;

/// Whether a has so few rows that b is best streamed as it lies. That pays for more rows where it
/// needs no sums across lanes, and for still more where b comes from beyond the second cache.
bool is_thin(const Machine& machine, const MatmulKind& kind, int64_t m, int64_t n, int64_t k) {
  const DataType type = kind.type;
  if (kind.transpose_b) return m <= (is_native(machine, type) && n >= 16 ? 1 : 4);
  if (uses_amx(machine, type)) return m <= 4;
  if (n <= 128) return m == 1;
  const int64_t bytes = n * k * type.bytes();
  const int64_t room = machine.memory("l2").bytes;
  if (bytes <= room) return m <= (type == sum_type(type) && machine.has("avx512") ? 6 : 8);
  if (!type.is_float() || kind.transpose_a || k < 128) return m <= 8;
  return m <= (bytes <= 2 * room ? 20 : kThinRows);
}

}  // namespace

TensorView Operators::cpu_matmul(const Context& context, const TensorView& a, const TensorView& b,
                                 DataType result_type) {
  const Shape shape = product_shape(a, b);
  const int64_t m = with_rank(shape, 2)[0];
  const int64_t n = b.shape[1];
  const int64_t k = b.shape[0];
  if (m * n == 0) return context.allocate(shape, result_type);
  const bool is_shallow = n <= kFewColumns ? k <= 8 : k <= 6 && n >= 128 && m >= 8;
  if (k > 0 && m * n >= 4096 && is_shallow) return shallow_matmul(context, a, b, result_type);
  if (n <= m && is_thin(machine_, {a.type, !is_transposed(b), !is_transposed(a)}, n, m, k))
    return thin_matmul(context, a, b, true, result_type);
  if (is_thin(machine_, {a.type, is_transposed(a), is_transposed(b)}, m, n, k))
    return thin_matmul(context, a, b, false, result_type);
  // In the transposed product a large factor need not be turned, though the result must.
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
  MatmulKind kind{a.type, is_transposed(swapped ? b : a) != swapped,
                  is_transposed(swapped ? a : b) != swapped, result_type};
  const auto pitch = [](const TensorView& x) { return x.strides[0] * x.type.bytes(); };
  const auto is_aligned = [&](const TensorView& x) {
    return (reinterpret_cast<intptr_t>(x.data) | pitch(x)) % 64 == 0;
  };
  const CpuProblem problem{.kind = kind,
                           .m = flat[swapped ? 1 : 0],
                           .n = flat[swapped ? 0 : 1],
                           .k = b.shape[0],
                           .a_pitch = pitch(left),
                           .b_pitch = pitch(right),
                           .a_is_aligned = is_aligned(left),
                           .b_is_aligned = is_aligned(right),
                           .is_turned = swapped};
  const CpuTiles tiles = packed_tiles(machine_, problem, options_.fast_math);
  const CpuBlocks blocks = packed_blocks(machine_, problem, tiles);
  if (blocks.parts > 1) kind.result = sum_type(a.type);
  Key key{"matmul", tiles.code()};
  key.second.insert(key.second.end(), {code_of(a.type), code_of(kind.result_type()),
                                       code_of(kind.transpose_a), code_of(kind.transpose_b)});
  const Shape by_parts{blocks.parts, flat[0], flat[1]};
  const TensorView result =
      context.allocate(blocks.parts > 1 ? by_parts : shape, kind.result_type());
  launch(context, kernel(key, [&] { return packed_product(kind, tiles); }),
         {left, right, reshaped(result, by_parts)},
         {Scalar::from_int(kInt32, blocks.rows), Scalar::from_int(kInt32, blocks.columns),
          Scalar::from_int(kInt32, blocks.steps)});
  return blocks.parts > 1 ? finish(context, {result}, shape, {.result = result_type}, {}) : result;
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
  const MatmulKind kind{.type = a.type, .result = result_type};
  const int64_t rows =
      std::max(ceil_div(flat[0], int64_t{4} * thread_count()), kLeastResults / flat[1]);
  launch(context, kernel(key, [&] { return shallow_product(kind, b.shape[0], columns); }),
         {factors[0], factors[1], reshaped(result, flat)}, {Scalar::from_int(kInt32, rows)});
  return result;
}

TensorView Operators::thin_matmul(const Context& context, const TensorView& a, const TensorView& b,
                                  bool swapped, DataType result_type) {
  const TensorView& large = swapped ? a : b;
  const TensorView thin = usable(context, swapped ? transposed(b) : a, 2);
  const TensorView stored = usable(context, is_transposed(large) ? transposed(large) : large, 2);
  MatmulKind kind{
      .type = a.type, .transpose_b = is_transposed(large) != swapped, .result = result_type};
  const Shape shape = product_shape(a, b);
  const Shape flat = with_rank(shape, 2);
  const Shape sizes{flat[swapped ? 1 : 0], flat[swapped ? 0 : 1], b.shape[0]};
  const CpuBlocks blocks = thin_blocks({kind, sizes[0], sizes[1], sizes[2]});
  if (blocks.parts > 1) kind.result = sum_type(a.type);
  const Shape by_parts{blocks.parts, flat[0], flat[1]};
  const TensorView result =
      context.allocate(blocks.parts > 1 ? by_parts : shape, kind.result_type());
  const ThinTiles tiles{lanes_of(machine_, a.type), sizes[0] == 1, swapped && sizes[0] > 1};
  const Key key{"thin_matmul",
                {code_of(a.type), code_of(kind.result_type()), code_of(kind.transpose_b),
                 code_of(tiles.has_one_row), code_of(tiles.turns_result)}};
  const Shape seen = tiles.has_one_row ? Shape{blocks.parts, 1, sizes[1]} : by_parts;
  launch(context, kernel(key, [&] { return thin_product(kind, tiles); }),
         {thin, stored, reshaped(result, seen)}, {Scalar::from_int(kInt32, blocks.columns)});
  return blocks.parts > 1 ? finish(context, {result}, shape, {.result = result_type}, {}) : result;
}

}  // namespace smalti::ops
