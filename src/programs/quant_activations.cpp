// What the low-bit products do about x: its rows for each expert, its order and its rounding.
#include "programs/quant_product.h"

namespace smalti::programs {

QuantProduct::QuantProduct(const QuantKind& kind, bool reads_table)
    : n(T::dynamic("n") * kind.row_multiple),
      x(T::StridedTensor("X", {m, k}, {T::dynamic("pitch", T::int64) * x_pitch_multiple(kind), 1},
                         kind.operand)) {
  if (kind.rounds_x()) x_scales = T::Tensor("X_scales", {m}, T::float32);
  if (kind.has_experts) {
    experts.rebind(T::dynamic("experts"));
    counts = T::Tensor("Counts", {experts}, T::int32);
  }
  if (reads_table) table.emplace();
  y = T::Tensor("Y", {m, n}, kind.result);
}

Value QuantProduct::row_blocks(int64_t tokens) const {
  return counts ? most_row_tiles(m, experts, tokens) : ceil_div(m, tokens);
}

Value QuantProduct::used_row_blocks(int64_t tokens) const {
  return table ? table->count() : scan_for_count(counts, m, tokens);
}

QuantProduct::Rows QuantProduct::rows_of(const Value& block, int64_t tokens) const {
  if (!counts) return {block * tokens, m, 0, false};
  return table ? (*table)[block] : scan_for_tile(counts, m, block, tokens);
}

PrimFunc prepare_activations(const QuantKind& kind, bool has_order) {
  constexpr int64_t kRun = 4096;
  return T::prim_func("prepare_activations", [&] {
    const Value m = T::dynamic("m");
    const Value k = T::dynamic("k");
    const Buffer x = strided_tensor("X", {m, k}, kind.result);
    const Buffer order = has_order ? T::Tensor("Order", {k}, T::int32) : Buffer();
    const Buffer prepared = strided_tensor("Prepared", {m, k}, kind.operand);
    const Buffer scales = kind.rounds_x() ? T::Tensor("Scales", {m}, T::float32) : Buffer();
    // `body` gets a place in a run, and the column there.
    const auto each_column = [&](const std::function<void(const Value&, const Value&)>& body) {
      for (auto run : T::serial(ceil_div(k, kRun))) {
        for (auto i : T::Parallel(kRun)) body(i, run * kRun + i);
      }
    };
    const auto ordered = [&](const Value& row, const Value& j) {
      return order ? x(row, order(j)) : x(row, j);
    };
    const auto round_row = [&](const Value& row) {
      const Buffer sizes = T::alloc_fragment("sizes", {kRun}, T::float32);
      const Buffer peak = T::alloc_fragment("peak", {1}, T::float32);
      T::clear(sizes);
      each_column([&](const Value& i, const Value& j) {
        const Value size = T::abs(T::cast(x(row, j), T::float32));
        // A NaN counts as infinite, so that the row's results are not numbers either.
        sizes(i) = T::max(sizes(i), T::if_then_else(size != size, T::infinity(T::float32), size));
      });
      T::reduce_max(sizes, peak);
      const Value scale = T::let("scale", peak(0) * (1 / *T::max_value(kind.operand).as_float()));
      // Multiplying by the reciprocal, and correcting that once, rounds as a division does. The
      // reciprocal is float64's, which is exact however the kernel is compiled, of a scale that is
      // raised if it is tiny.
      const Value boost =
          T::let("boost", T::if_then_else(scale < 0x1p-60, T::cast(0x1p60, T::float32), 1));
      const Value divisor = T::let("divisor", scale * boost);
      const Value reciprocal =
          T::let("reciprocal", T::cast(1 / T::cast(divisor, T::float64), T::float32));
      each_column([&](const Value&, const Value& j) {
        const Value value = T::cast(ordered(row, j), T::float32) * boost;
        const Value rough = value * reciprocal;
        const Value steps = T::fma(T::fma(-rough, divisor, value), reciprocal, rough);
        // Adding this rounds to an integer, and leaves that in the low bits.
        const Value whole = kind.operand.is_float()
                                ? steps
                                : T::cast(T::reinterpret(steps + 0x1.8p23, T::int32), kind.operand);
        prepared(row, j) = T::if_then_else(scale > 0 && reciprocal > 0, whole, 0);
      });
      for ([[maybe_unused]] auto once : T::Parallel(1)) scales(row) = scale;
    };

    for (auto row : T::Kernel(m, {.threads = 512})) {
      T::annotate_plan({.early_launch = true});
      if (kind.rounds_x()) {
        round_row(row);
      } else {
        each_column([&](const Value&, const Value& j) { prepared(row, j) = ordered(row, j); });
      }
    }
  });
}

}  // namespace smalti::programs
