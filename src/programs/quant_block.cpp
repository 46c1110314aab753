#include "programs/quant_block.h"

#include <numeric>
#include <utility>

namespace smalti::programs {
namespace {

constexpr int64_t kWarp = 32;
constexpr int64_t kTileAlignment = 128;
constexpr int64_t kMostWaitingSums = 32;
/// The columns that a word of a sparse weight's metadata describes.
constexpr int64_t kWordColumns = 16;
/// The rows of a unit that one thread holds are this far apart.
constexpr int64_t kHalfUnit = kGpuUnitRows / 2;

/// What small floats are divided by to become float16 in the fewest steps. Those that it holds are
/// left with their own bias, and the others get its largest exponent.
double half_divisor(const QuantKind& kind) {
  if (kind.operand != T::float16 || !kind.has_finite_floats()) return 1;
  const double ratio = bias_between(kind.type, T::float16);
  return ratio > 1 ? ratio : 2 / ratio;
}

Buffer laid_out(const std::string& name, DataType type, const layout::Layout& layout) {
  Buffer fragment = T::alloc_fragment(name, layout.shape(), type);
  T::annotate_layout(fragment, layout);
  return fragment;
}

void finish(std::vector<std::function<void()>>& scalings) {
  for (const auto& scaling : std::exchange(scalings, {})) scaling();
}

}  // namespace

GpuWeight::GpuWeight(const QuantKind& kind, const Value& units, const Value& across,
                     const Value& groups) {
  const auto declare = [&](const char* name, const Unit& unit) {
    return T::Tensor(name, {units, across, unit.pieces(), unit.holders() * unit.piece / 16},
                     T::uint16);
  };
  codes = declare("Codes", gpu_unit(kind, kind.type.bits()));
  if (kind.is_sparse) positions = declare("Positions", gpu_positions_unit());
  scales =
      T::Tensor("Scales", {units, groups * kGpuUnitRows * kind.gpu_fields()}, kind.gpu_field());
  factors = T::Tensor("Factors", {units * kGpuUnitRows}, T::float32);
  if (kind.has_table) table = T::Tensor("Table", {1 << kind.type.bits()}, kind.scale);
}

std::vector<Buffer> GpuWeight::all() const {
  std::vector tensors{codes, positions, scales, factors, table};
  std::erase_if(tensors, [](const Buffer& each) { return !each; });
  return tensors;
}

QuantBlock::QuantBlock(const QuantKind& kind, const QuantTiles& tiles, const GpuWeight& weight,
                       int64_t runs)
    : kind_(kind),
      t_(tiles),
      weight_(weight),
      warps_(tiles.units * tiles.slices),
      rows_(warps_ * kGpuUnitRows),
      columns_(tiles.depth * kGpuUnitColumns),
      fields_(kind.gpu_fields()),
      part_groups_(ceil_div(columns_, kind.group)),
      scales_sums_((tiles.scales_sums && kind.group >= kLeastSumGroup) || kind.rounds_x()),
      divisor_(scales_sums_ ? half_divisor(kind) : 1) {
  streams_.push_back({gpu_unit(kind, kind.type.bits()), weight.codes, {}});
  if (kind.is_sparse) streams_.push_back({gpu_positions_unit(), weight.positions, {}});
  for (Stream& stream : streams_) {
    const std::vector<Value> shape = stream.tensor.shape();
    stream.tile = T::alloc_shared(
        "halves", {t_.units, t_.slices * t_.parts * t_.depth, shape[2], shape[3]}, T::uint16);
  }
  const int64_t per_group = kGpuUnitRows * fields_;
  const int64_t run_bytes = kind.gpu_field().bytes() * per_group * t_.units / runs;
  const int64_t groups = round_up(ceil_div(t_.step_columns(), kind.group),
                                  kTileAlignment / std::gcd(kTileAlignment, run_bytes));
  scale_tile_ =
      T::alloc_shared("scales", {runs, t_.units / runs, groups * per_group}, kind.gpu_field());
  factors_ = T::alloc_fragment("factors", {rows_}, T::float32);
  sums_ = T::alloc_fragment("sums", {rows_, t_.operand_rows()}, T::float32);
  if (!weight.table) return;
  levels_ = T::alloc_shared("table", weight.table.shape(), kind.scale);
  T::copy(weight.table, levels_);
}

void QuantBlock::load_factors(const std::vector<Value>& runs) const {
  const int64_t length = t_.units / std::ssize(runs);
  for (auto i : T::Parallel(rows_)) {
    Value unit = runs[0];
    for (int64_t run = 1; run < std::ssize(runs); ++run)
      unit.rebind(T::if_then_else(unit_of(i) / length == run, runs[run] - run * length, unit));
    factors_(i) = weight_.factors(unit * kGpuUnitRows + channel_of(i));
  }
}

void QuantBlock::multiply(const QuantOperands& operands) const {
  const int64_t runs = std::ssize(operands.runs);
  const int64_t length = t_.units / runs * kGpuUnitRows;
  const int64_t width = round_up(length, kTileAlignment / T::float32.bytes());
  Buffer factors;
  if (operands.streams_factors)
    factors = T::alloc_shared("factor_tile", {runs * width}, T::float32);
  else
    load_factors(operands.runs);
  T::clear(sums_);
  for (auto turn : T::Pipelined(operands.steps, {.num_stages = static_cast<int>(t_.stages)})) {
    const Value step = operands.first_step + turn;
    load_weights(operands, step);
    for (int64_t run = 0; factors && run < runs; ++run)
      T::copy(weight_.factors(operands.runs[run] * kGpuUnitRows), {factors(run * width), {width}});
    if (operands.load_x) operands.load_x(step);
    if (factors) {
      for (auto i : T::Parallel(rows_))
        factors_(i) = factors(channel_of(i) / length * width + modulo(channel_of(i), length));
    }
    // Each part is widened while the one before is multiplied.
    std::vector<Part> parts;
    for (int64_t number = 0; number < t_.parts; ++number) parts.push_back(fetch(number));
    Scalings scalings;
    for (const Part& part : parts)
      accumulate(
          part, [&](int64_t column) { return operands.x(step, column); }, scalings);
    finish(scalings);
  }
}

void QuantBlock::load_weights(const QuantOperands& operands, const Value& step) const {
  const T::CopyOptions once{operands.is_sole_reader ? T::Eviction::First : T::Eviction::Normal};
  const int64_t runs = std::ssize(operands.runs);
  for (const auto& [unit, tensor, tile] : streams_) {
    const std::vector<Value> sides = tile.shape();
    for (int64_t run = 0; run < runs; ++run) {
      T::copy(
          tensor(operands.runs[run], step * sides[1], 0, 0),
          {tile(run * t_.units / runs, 0, 0, 0), {t_.units / runs, sides[1], sides[2], sides[3]}},
          once);
    }
  }
  const Value first = step * t_.step_columns() / kind_.group * (kGpuUnitRows * fields_);
  for (int64_t run = 0; run < runs; ++run) {
    T::copy(weight_.scales(operands.runs[run], first),
            {scale_tile_(run, 0, 0), {1, t_.units / runs, scale_tile_.shape()[2]}}, once);
  }
}

Buffer QuantBlock::fetch_codes(int64_t part) const {
  const auto& [unit, tensor, tile] = streams_[0];
  const layout::Layout lanes = layout::spatial({unit.holders()}) *
                               layout::replicated(kWarp / unit.holders()).local({unit.piece / 16});
  const Buffer held = laid_out(
      "held", T::uint16,
      layout::spatial({t_.units, t_.slices, 1, 1, 1}).local({t_.depth, unit.pieces(), 1}) * lanes);
  for (auto i : T::Parallel(held.shape()))
    held.at(i) = tile(i[0], (i[1] * t_.parts + part) * t_.depth + i[2], i[3], i[4]);
  return T::view(held, kind_.type, layout::spatial({warps_, 1}).local({1, t_.depth}) * unit.layout);
}

Buffer QuantBlock::fetch_metadata(int64_t part) const {
  constexpr int64_t kWords = kGpuUnitColumns / kWordColumns;
  Buffer words = T::alloc_fragment("metadata", {rows_, columns_ / kWordColumns}, T::uint16);
  for (auto [i, j] : T::Parallel(rows_, columns_ / kWordColumns)) {
    const Value unit = (slice_of(i) * t_.parts + part) * t_.depth + j / kWords;
    const Value place = (i % kHalfUnit * kWords + j % kWords) * 2 + i / kHalfUnit % 2;
    words(i, j) = streams_[1].tile(unit_of(i), unit, 0, place);
  }
  return words;
}

QuantBlock::Part QuantBlock::fetch(int64_t number) const {
  Part part{number, fetch_codes(number), {}, {}};
  if (kind_.is_sparse) part.metadata = fetch_metadata(number);
  const layout::Layout of_unit =
      layout::local({2, 1, 1}).spatial({kHalfUnit, 1, 1}) * layout::replicated(4).local({fields_});
  part.groups = laid_out("groups", kind_.gpu_field(),
                         layout::spatial({warps_, 1, 1}).local({1, part_groups_, 1}) * of_unit);
  const Value length = scale_tile_.shape()[1];
  for (auto [i, own, field] : T::Parallel(rows_, part_groups_, fields_)) {
    const Value group = (slice_of(i) * t_.parts + number) * columns_ / kind_.group + own;
    const Value row = i % kHalfUnit * 2 + i / kHalfUnit % 2;
    part.groups(i, own, field) = scale_tile_(unit_of(i) / length, modulo(unit_of(i), length),
                                             (group * kGpuUnitRows + row) * fields_ + field);
  }
  return part;
}

Value QuantBlock::scale_of(const Part& part, const Value& row, const Value& group) const {
  const Value field = part.groups(row, group, 0);
  if (!kind_.has_exponent_scales) return T::reinterpret(field, kind_.scale);
  return T::reinterpret(T::cast(T::cast(field, T::uint32) << kBrainMantissaBits, T::uint16),
                        kind_.scale);
}

/// The weight whose code is at (i, j).
Value QuantBlock::weight_at(const Part& part, const Value& i, const Value& j) const {
  const Value group = j * (kind_.is_sparse ? 2 : 1) / kind_.group;
  Value level = kind_.has_table ? levels_(part.codes(i, j)) : part.codes(i, j);
  if (kind_.has_zeros) {
    const Value zero = T::cast(part.groups(i, group, 1), kind_.type);
    level.rebind(T::cast(level, T::int32) - T::cast(zero, T::int32));
  }
  if (const double divisor = divisor_ * kind_.gpu_scale_boost(); divisor != 1)
    level.rebind(T::cast(level, kind_.scale) * T::cast(1 / divisor, kind_.scale));
  if (scales_sums_) return level;
  Value scaled = T::cast(level, kind_.scale) * scale_of(part, i, group);
  if (!kind_.has_minimums) return scaled;
  return scaled + T::reinterpret(part.groups(i, group, 1), kind_.scale);
}

Buffer QuantBlock::widen(const Part& part) const {
  Buffer kept = T::alloc_fragment("w", part.codes.shape(), kind_.operand);
  for (auto at : T::Parallel(kept.shape())) kept.at(at) = weight_at(part, at[0], at[1]);
  return kept;
}

/// `scalings` has what is left to do once the products are complete.
void QuantBlock::accumulate(const Part& part, const std::function<T::Element(int64_t)>& x,
                            Scalings& scalings) const {
  const Buffer weights = widen(part);
  const int64_t tokens = t_.operand_rows();
  const int64_t groups = scales_sums_ ? part_groups_ : 1;
  const int64_t length = columns_ / groups;
  for (int64_t group = 0; group < groups; ++group) {
    // Sums that wait take registers.
    if (groups > 1 || tokens > kMostWaitingSums) finish(scalings);
    const Buffer into =
        scales_sums_ ? T::alloc_fragment("group_sums", sums_.shape(), sum_type(kind_.operand))
                     : sums_;
    const T::Region rows{x(part.number * columns_ + group * length), {tokens, length}};
    const T::GemmOptions options{
        .transpose_B = true, .policy = T::GemmWarpPolicy::FullRow, .clear_accum = scales_sums_};
    const auto of_group = [&](const Buffer& all, int64_t columns) {
      return T::Region{all(0, group * length / columns), {rows_, length / columns}};
    };
    kind_.is_sparse ? T::gemm_sp(of_group(weights, 2), of_group(part.metadata, kWordColumns), rows,
                                 into, options)
                    : T::gemm(of_group(weights, 1), rows, into, options);
    if (!scales_sums_) continue;
    scalings.emplace_back([this, &part, into, group, tokens] {
      for (auto [i, j] : T::Parallel(rows_, tokens)) {
        sums_(i, j) +=
            T::cast(into(i, j), T::float32) * T::cast(scale_of(part, i, group), T::float32);
      }
    });
  }
}

Buffer QuantBlock::staged(DataType type,
                          const std::function<Value(const Value&, const Value&)>& finish) const {
  Buffer tile = T::alloc_shared("staged", {t_.operand_rows(), t_.units * kGpuUnitRows}, type);
  for (auto at : T::Parallel(rows_, t_.operand_rows())) {
    const Value& i = at[0];
    const Value& j = at[1];
    const Value sum = divisor_ != 1 ? sums_(i, j) * divisor_ : Value(sums_(i, j));
    const Value value = finish(sum * factors_(i), j % t_.tokens);
    T::If(j / t_.tokens == slice_of(i) || t_.slices == 1, [&] { tile(j, channel_of(i)) = value; });
  }
  return tile;
}

Value QuantBlock::total(const Buffer& staged, const Value& token, const Value& channel) const {
  Value sum = staged(token, channel);
  for (int64_t slice = 1; slice < t_.slices; ++slice)
    sum.rebind(sum + staged(slice * t_.tokens + token, channel));
  return sum;
}

int64_t Unit::holders() const { return layout.shape()[0] * layout.shape()[1] / layout.slots(); }

Unit gpu_unit(const QuantKind& kind, int bits) {
  const layout::Layout operand = layout::mma_operands(kind.rounds_x() ? T::int8 : T::float16).a;
  const int64_t columns = kGpuUnitColumns / (kind.is_sparse ? 2 : 1);
  const layout::Layout plain = layout::local({1, columns / operand.shape()[1]}) * operand;
  std::vector<layout::Digit> slots = plain.slot_digits();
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

}  // namespace smalti::programs
