// The low-bit product on a GPU, for every type. Its operands are swapped: the weight is the first
// of the matrix instructions, which may come from registers, and x the second, which may have as
// few as 8 rows. So a block computes a tile of yᵀ: it loads plain halfwords, views them as codes in
// the instruction's layout, and casts those.
//
// With few rows of x, a narrow weight would leave most of the GPU idle. So several warps take the
// same rows over different slices of the columns. The slices of x stand side by side as further
// rows, and of the product only the blocks in which the slices match are kept.
#include <numeric>
#include <utility>

#include "programs/quant_product.h"

namespace smalti::programs {
namespace {

constexpr int64_t kWarp = 32;
constexpr int64_t kTileAlignment = 128;
constexpr int64_t kMostWaitingSums = 32;
/// The columns that a word of a sparse weight's metadata describes.
constexpr int64_t kWordColumns = 16;
/// The rows of a unit that one thread holds are this far apart.
constexpr int64_t kHalfUnit = kGpuUnitRows / 2;

using Digits = std::vector<layout::Digit>;
using Scalings = std::vector<std::function<void()>>;

/// What small floats are divided by to become float16 in the fewest steps. Those that it holds are
/// left with their own bias, and the others get its largest exponent.
double half_divisor(const QuantKind& kind) {
  const DataType type = kind.type;
  const bool has_nan = type == T::float8_e4m3fn || type == T::float8_e5m2;
  if (kind.operand != T::float16 || !type.is_float() || has_nan) return 1;
  const double ratio = bias_between(type, T::float16);
  return ratio > 1 ? ratio : 2 / ratio;
}

Buffer laid_out(const std::string& name, DataType type, const layout::Layout& layout) {
  Buffer fragment = T::alloc_fragment(name, layout.shape(), type);
  T::annotate_layout(fragment, layout);
  return fragment;
}

/// Codes or positions, on their way from memory to registers.
struct Stream {
  Unit unit;
  Buffer tensor, tile;
};

class GpuQuantProduct {
 public:
  GpuQuantProduct(const QuantKind& kind, const QuantTiles& tiles)
      : kind_(kind),
        t_(tiles),
        p_(kind, tiles.reads_table),
        warps_(tiles.units * tiles.slices),
        rows_(warps_ * kGpuUnitRows),
        columns_(tiles.depth * kGpuUnitColumns),
        tokens_(tiles.slices * tiles.tokens),
        fields_(kind.gpu_fields()),
        part_groups_(ceil_div(columns_, kind.group)),
        scales_sums_(tiles.scales_sums || kind.rounds_x()),
        divisor_(scales_sums_ ? half_divisor(kind) : 1) {}

  void record() {
    streams_.push_back(declare("Codes", gpu_unit(kind_, kind_.type.bits())));
    if (kind_.is_sparse) streams_.push_back(declare("Positions", gpu_positions_unit()));
    scales_ =
        T::Tensor("Scales", {all_units_, T::dynamic("groups") * kGpuUnitRows * fields_}, T::uint16);
    factors_ = T::Tensor("Factors", {all_units_ * kGpuUnitRows}, T::float32);
    if (kind_.has_table) table_ = T::Tensor("Table", {1 << kind_.type.bits()}, kind_.scale);
    const Value splits = t_.splits > 1 ? T::dynamic("splits") : 1;
    if (t_.splits > 1) partials_ = T::Tensor("Partials", {splits, p_.m, p_.n}, T::float32);
    for (auto [bx, by, split] :
         T::Kernel(ceil_div(p_.n, t_.units * kGpuUnitRows), p_.row_blocks(t_.tokens), splits,
                   {.threads = static_cast<int>(warps_ * kWarp)})) {
      T::annotate_plan({.cluster = {{1, 1}}, .split = 1});
      multiply(bx * t_.units, p_.rows_of(by, t_.tokens), split, splits);
    }
    if (partials_) add_up(splits);
  }

 private:
  Stream declare(const std::string& name, const Unit& unit) const {
    const Extents shape{all_units_, unit_columns_, unit.pieces(), unit.holders() * unit.piece / 16};
    return {unit, T::Tensor(name, shape, T::uint16), {}};
  }

  void allocate_tiles() {
    for (Stream& stream : streams_) {
      const std::vector<Value> shape = stream.tensor.shape();
      stream.tile = T::alloc_shared(
          "halves", {t_.units, t_.slices * t_.parts * t_.depth, shape[2], shape[3]}, T::uint16);
    }
    x_tile_ = T::alloc_shared("x", {tokens_, t_.parts * columns_}, kind_.operand);
    const int64_t per_group = kGpuUnitRows * fields_;
    const int64_t least = kTileAlignment / std::gcd(kTileAlignment, 2 * per_group * t_.units);
    const int64_t groups = round_up(ceil_div(t_.step_columns(), kind_.group), least);
    scale_tile_ = T::alloc_shared("scales", {t_.units, groups * per_group}, T::uint16);
    sums_ = T::alloc_fragment("sums", {rows_, tokens_}, T::float32);
    if (!table_) return;
    levels_ = T::alloc_shared("table", table_.shape(), kind_.scale);
    T::copy(table_, levels_);
  }

  // A row of the block's first operand is (unit, slice, row in the unit).
  Value unit_of(const Value& row) const { return row / kGpuUnitRows / t_.slices; }
  Value slice_of(const Value& row) const { return modulo(row / kGpuUnitRows, t_.slices); }
  Value channel_of(const Value& row) const {
    return unit_of(row) * kGpuUnitRows + row % kGpuUnitRows;
  }

  /// `first_unit` counts within the expert.
  void multiply(const Value& first_unit, const QuantProduct::Rows& tokens, const Value& split,
                const Value& splits) {
    const Value unit = tokens.expert * ceil_div(p_.n, kGpuUnitRows) + first_unit;
    const Value steps = ceil_div(ceil_div(p_.k, t_.step_columns()), splits);
    allocate_tiles();
    const Buffer factors = T::alloc_fragment("factors", {rows_}, T::float32);
    for (auto i : T::Parallel(rows_)) factors(i) = factors_(unit * kGpuUnitRows + channel_of(i));
    T::clear(sums_);
    for (auto turn : T::Pipelined(T::if_then_else(tokens.is_idle, 0, steps),
                                  {.num_stages = static_cast<int>(t_.stages)})) {
      load_step(unit, tokens.first, split * steps + turn);
      // Each part is widened while the one before is multiplied.
      std::vector<Part> parts;
      for (int64_t number = 0; number < t_.parts; ++number) parts.push_back(fetch(number));
      Scalings scalings;
      for (const Part& part : parts) accumulate(part, widen(part), scalings);
      finish(scalings);
    }
    store(factors, tokens, first_unit * kGpuUnitRows, split);
  }

  void load_step(const Value& unit, const Value& token, const Value& step) const {
    const Value column = step * t_.step_columns();
    for (const Stream& each : streams_)
      T::copy(each.tensor(unit, step * each.tile.shape()[1], 0, 0), each.tile);
    T::copy(scales_(unit, column / kind_.group * (kGpuUnitRows * fields_)), scale_tile_);
    const int64_t length = t_.parts * columns_;
    for (int64_t slice = 0; slice < t_.slices; ++slice) {
      T::copy(p_.x(token, column + slice * length),
              {x_tile_(slice * t_.tokens, 0), {t_.tokens, length}});
    }
  }

  /// What registers hold of a part of a step.
  struct Part {
    int64_t number = 0;
    Buffer codes;
    Buffer metadata;  ///< Of a sparse weight, as T.gemm_sp takes it.
    Buffer groups;    ///< (row, group, field)
  };

  Buffer fetch(const Stream& stream, DataType type, int64_t part) const {
    const Unit& unit = stream.unit;
    const layout::Layout lanes =
        layout::spatial({unit.holders()}) *
        layout::replicated(kWarp / unit.holders()).local({unit.piece / 16});
    const Buffer held = laid_out(
        "held", T::uint16,
        layout::spatial({t_.units, t_.slices, 1, 1, 1}).local({t_.depth, unit.pieces(), 1}) *
            lanes);
    for (auto i : T::Parallel(held.shape()))
      held.at(i) = stream.tile(i[0], (i[1] * t_.parts + part) * t_.depth + i[2], i[3], i[4]);
    return T::view(held, type, layout::spatial({warps_, 1}).local({1, t_.depth}) * unit.layout);
  }

  Buffer fetch_metadata(int64_t part) const {
    constexpr int64_t kWords = kGpuUnitColumns / kWordColumns;
    Buffer words = T::alloc_fragment("metadata", {rows_, columns_ / kWordColumns}, T::uint16);
    for (auto [i, j] : T::Parallel(rows_, columns_ / kWordColumns)) {
      const Value unit = (slice_of(i) * t_.parts + part) * t_.depth + j / kWords;
      const Value place = (i % kHalfUnit * kWords + j % kWords) * 2 + i / kHalfUnit % 2;
      words(i, j) = streams_[1].tile(unit_of(i), unit, 0, place);
    }
    return words;
  }

  Part fetch(int64_t number) const {
    Part part{number, fetch(streams_[0], kind_.type, number), {}, {}};
    if (kind_.is_sparse) part.metadata = fetch_metadata(number);
    const layout::Layout of_unit = layout::local({2, 1, 1}).spatial({kHalfUnit, 1, 1}) *
                                   layout::replicated(4).local({fields_});
    part.groups = laid_out("groups", T::uint16,
                           layout::spatial({warps_, 1, 1}).local({1, part_groups_, 1}) * of_unit);
    for (auto [i, own, field] : T::Parallel(rows_, part_groups_, fields_)) {
      const Value group = (slice_of(i) * t_.parts + number) * columns_ / kind_.group + own;
      const Value row = i % kHalfUnit * 2 + i / kHalfUnit % 2;
      part.groups(i, own, field) =
          scale_tile_(unit_of(i), (group * kGpuUnitRows + row) * fields_ + field);
    }
    return part;
  }

  Value scale_of(const Part& part, const Value& row, const Value& group) const {
    return T::reinterpret(part.groups(row, group, 0), kind_.scale);
  }

  /// The weight whose code is at (i, j).
  Value weight_at(const Part& part, const Value& i, const Value& j) const {
    const Value group = j * (kind_.is_sparse ? 2 : 1) / kind_.group;
    Value level = kind_.has_table ? levels_(part.codes(i, j)) : part.codes(i, j);
    if (kind_.has_zeros) {
      const Value zero = T::cast(part.groups(i, group, 1), kind_.type);
      level.rebind(T::cast(level, T::int32) - T::cast(zero, T::int32));
    }
    if (divisor_ != 1) return T::cast(level, kind_.scale) * T::cast(1 / divisor_, kind_.scale);
    if (scales_sums_) return level;
    Value scaled = T::cast(level, kind_.scale) * scale_of(part, i, group);
    if (!kind_.has_minimums) return scaled;
    return scaled + T::reinterpret(part.groups(i, group, 1), kind_.scale);
  }

  Buffer widen(const Part& part) const {
    Buffer kept = T::alloc_fragment("w", part.codes.shape(), kind_.operand);
    for (auto at : T::Parallel(kept.shape())) kept.at(at) = weight_at(part, at[0], at[1]);
    return kept;
  }

  static void finish(Scalings& scalings) {
    for (const auto& scaling : std::exchange(scalings, {})) scaling();
  }

  /// `scalings` has what is left to do once the products are complete.
  void accumulate(const Part& part, const Buffer& weights, Scalings& scalings) const {
    const int64_t groups = scales_sums_ ? part_groups_ : 1;
    const int64_t length = columns_ / groups;
    for (int64_t group = 0; group < groups; ++group) {
      // Sums that wait take registers.
      if (groups > 1 || tokens_ > kMostWaitingSums) finish(scalings);
      const Buffer into =
          scales_sums_ ? T::alloc_fragment("group_sums", sums_.shape(), sum_type(kind_.operand))
                       : sums_;
      const T::Region x{x_tile_(0, part.number * columns_ + group * length), {tokens_, length}};
      const T::GemmOptions options{
          .transpose_B = true, .policy = T::GemmWarpPolicy::FullRow, .clear_accum = scales_sums_};
      const auto of_group = [&](const Buffer& all, int64_t columns) {
        return T::Region{all(0, group * length / columns), {rows_, length / columns}};
      };
      kind_.is_sparse ? T::gemm_sp(of_group(weights, 2), of_group(part.metadata, kWordColumns), x,
                                   into, options)
                      : T::gemm(of_group(weights, 1), x, into, options);
      if (!scales_sums_) continue;
      scalings.emplace_back([this, &part, into, group] {
        for (auto [i, j] : T::Parallel(rows_, tokens_)) {
          sums_(i, j) +=
              T::cast(into(i, j), T::float32) * T::cast(scale_of(part, i, group), T::float32);
        }
      });
    }
  }

  /// Transposes the sums through shared memory, and adds up the slices.
  void store(const Buffer& factors, const QuantProduct::Rows& tokens, const Value& channel,
             const Value& split) const {
    const int64_t channels = t_.units * kGpuUnitRows;
    const bool is_final = t_.slices == 1 && !partials_;
    const Buffer staged =
        T::alloc_shared("staged", {tokens_, channels}, is_final ? kind_.result : T::float32);
    for (auto at : T::Parallel(rows_, tokens_)) {
      const Value& i = at[0];
      const Value& j = at[1];
      Value value = sums_(i, j);
      if (divisor_ != 1) value.rebind(value * divisor_);
      value.rebind(value * factors(i));
      if (p_.x_scales) value.rebind(value * p_.x_scales(tokens.first + j % t_.tokens));
      T::If(j / t_.tokens == slice_of(i) || t_.slices == 1,
            [&] { staged(j, channel_of(i)) = value; });
    }
    if (is_final && !p_.counts) return T::copy(staged, p_.y(tokens.first, channel));
    for (auto [i, j] : T::Parallel(t_.tokens, channels)) {
      Value total = staged(i, j);
      for (int64_t slice = 1; slice < t_.slices; ++slice)
        total.rebind(total + staged(slice * t_.tokens + i, j));
      const Value token = tokens.first + i;
      const T::Element place =
          partials_ ? partials_(split, token, channel + j) : p_.y(token, channel + j);
      T::If(token < tokens.end, [&] { place = total; });
    }
  }

  /// The second kernel of split-K.
  void add_up(const Value& splits) const {
    constexpr int64_t kRun = 512;
    for (auto [run, row] : T::Kernel(ceil_div(p_.n, kRun), p_.m)) {
      T::annotate_plan({.early_launch = true});
      const Buffer total = T::alloc_fragment("total", {kRun}, T::float32);
      T::clear(total);
      for (auto split : T::serial(splits)) {
        for (auto i : T::Parallel(kRun)) total(i) += partials_(split, row, run * kRun + i);
      }
      T::copy(total, p_.y(row, run * kRun));
    }
  }

  const QuantKind& kind_;
  const QuantTiles& t_;
  QuantProduct p_;
  int64_t warps_;
  int64_t rows_;     ///< Of the first operand.
  int64_t columns_;  ///< Of a part.
  int64_t tokens_;   ///< The rows of the second operand: those of x, for each slice.
  int64_t fields_;
  int64_t part_groups_;
  bool scales_sums_;
  double divisor_;  ///< Of the weights as they are multiplied.
  Value all_units_ = T::dynamic("units");
  Value unit_columns_ = T::dynamic("unit_columns");
  std::vector<Stream> streams_;
  Buffer scales_, factors_, table_, partials_;
  Buffer x_tile_, scale_tile_, levels_, sums_;
};

}  // namespace

int64_t Unit::holders() const { return layout.shape()[0] * layout.shape()[1] / layout.slots(); }

Unit gpu_unit(const QuantKind& kind, int bits) {
  const layout::Layout operand = layout::mma_operands(kind.rounds_x() ? T::int8 : T::float16).a;
  const int64_t columns = kGpuUnitColumns / (kind.is_sparse ? 2 : 1);
  const layout::Layout plain = layout::local({1, columns / operand.shape()[1]}) * operand;
  Digits slots = plain.slot_digits();
  // A row's codes share their scale, so they come together.
  std::stable_partition(slots.begin(), slots.end(),
                        [](const layout::Digit& digit) { return digit.axis == 1; });
  // The elements of a register lie whole elements apart, so that one mask takes out all. Bytes that
  // are looked up have a hex digit each.
  const bool is_masked = kind.operand == T::int8 && kind.type.is_integer() && !kind.has_table;
  const int width = !kind.rounds_x() ? 16 : is_masked ? 8 : 4;
  const int within = kind.rounds_x() ? 2 : 1;
  const int below = std::min(std::countr_zero<unsigned>(width / std::gcd(width, bits)),
                             static_cast<int>(slots.size()) - within);
  std::rotate(slots.begin(), slots.begin() + within, slots.begin() + within + below);
  const layout::Layout unit =
      layout::from_digits({kGpuUnitRows, columns}, plain.thread_digits(), slots);
  return {unit, bits, static_cast<int>(std::gcd<int64_t>(unit.slots() * bits, 128))};
}

Unit gpu_positions_unit() {
  return {layout::local({2, 1})
              .spatial({kHalfUnit, kGpuUnitColumns / kWordColumns})
              .local({1, kWordColumns / 2}),
          2, 32};
}

PrimFunc gpu_quant_matmul(const QuantKind& kind, const QuantTiles& tiles) {
  return T::prim_func("quant_matmul", [&] { GpuQuantProduct(kind, tiles).record(); });
}

}  // namespace smalti::programs
