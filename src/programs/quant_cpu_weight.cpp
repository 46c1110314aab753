#include "programs/quant_cpu_weight.h"

namespace smalti::programs {
namespace {

constexpr int64_t kMostStages = 32;  ///< The language's limit.
constexpr int kWord = 32;
constexpr int kHalf = 16;

Value word_of(int64_t bits) { return T::cast(bits, T::uint32); }

}  // namespace

DataType cpu_half_type(DataType type) {
  const bool fits = type.exponent_bits() < T::float16.exponent_bits() || type == T::float8_e5m2;
  return fits ? T::float16 : T::bfloat16;
}

Unit cpu_unit(const QuantKind& kind, int bits, int64_t lanes) {
  const layout::Layout rows = layout::spatial({lanes, 1});
  const int64_t kept = kind.cpu_span() / (kind.is_sparse ? 2 : 1);
  if (kind.has_bytes()) return {rows.local({1, kept / 4}).spatial({1, 4}), bits, 8};
  if (!kind.type.is_float() || bits != kind.type.bits())
    return {rows.local({1, kept}), bits, kWord};
  // float16 is converted from half a vector, and bfloat16 is cut from each lane's word.
  const layout::Layout pair = layout::spatial({1, 2});
  const layout::Layout halves = cpu_half_type(kind.type) == T::float16 ? pair * rows : rows * pair;
  return {layout::local({1, kept / 2}) * halves, bits, kHalf};
}

CpuWeight::CpuWeight(const QuantKind& kind, const QuantProduct& product, int64_t lanes)
    : span(kind.cpu_span()), run(kind.cpu_run()), kind_(kind), p_(product), lanes_(lanes) {
  const Value units = T::dynamic("units");
  const auto tensor = [&](const char* name, DataType type, int64_t in_span) {
    return T::Tensor(name, {units, spans * in_span, lanes}, type);
  };
  const int64_t groups = span / kind.group;
  codes_ = tensor("Codes", T::uint32, words_for(span, kind.type.bits()));
  if (kind.is_sparse) positions_ = tensor("Positions", T::uint32, words_for(span, 2));
  scales_ = tensor("Scales", kind.block > 0 ? T::int8 : kind.scale, groups);
  if (kind.has_zeros) zeros_ = tensor("Zeros", T::uint8, groups);
  if (kind.block > 0) block_scales_ = tensor("Block_scales", kind.scale, 1);
  if (kind.has_minimums) {
    minimums_ = tensor("Minimums", T::int8, groups);
    block_minimums_ = tensor("Block_minimums", kind.scale, 1);
  }
  factors_ = T::Tensor("Factors", {units * lanes}, T::float32);
  if (kind.table_reach > 0) {
    table_ = T::Tensor("Table", {16}, T::uint8);
  } else if (kind.has_table) {
    table_ = T::Tensor("Table", {1 << kind.type.bits()}, T::float32);
  }
}

void CpuWeight::launch(const CpuQuantTiles& tiles, const Multiply& multiply) {
  const Value all = ceil_div(p_.n, lanes_);
  const Value units = T::max(T::Scalar("units", T::int32), 1);
  for (auto [bx, by] :
       T::Kernel(ceil_div(all, units), p_.row_blocks(tiles.tokens), {.threads = 1})) {
    const QuantProduct::Rows rows = p_.rows_of(by, tiles.tokens);
    const Value own = T::let("own", T::min(all - bx * units, units));
    const Buffer sums =
        T::alloc_fragment("sums", {tiles.tokens, tiles.streams * lanes_}, T::float32);
    load_table();
    for (auto turn : T::serial(ceil_div(own, tiles.streams))) {
      const Value start = T::let("start", bx * units + turn * tiles.streams);
      const Value first = rows.expert * all + start;
      const Value count = T::let("count", T::min(own - turn * tiles.streams, tiles.streams));
      T::clear(sums);
      T::If(!rows.is_idle, [&] { multiply(sums, first, count, rows); });
      for (auto [i, j] : T::Parallel(T::min(rows.end - rows.first, tiles.tokens), count * lanes_))
        p_.y(rows.first + i, start * lanes_ + j) = sums(i, j) * factors_(first * lanes_ + j);
    }
  }
}

void CpuWeight::load_table() {
  if (!table_) return;
  levels_ = T::alloc_shared("table", table_.shape(), table_.dtype());
  T::copy(table_, levels_);
}

void CpuWeight::within(const Value& unit, const Value& token,
                       const std::function<void()>& body) const {
  T::If(unit >= 0 && unit < codes_.shape()[0] && token >= 0 && token < p_.m, body);
}

void CpuWeight::stream(const CpuQuantTiles& tiles, const Value& first, const Value& count,
                       const Value& token,
                       const std::function<void(Place&, const Value& channel)>& body) {
  const int64_t bytes = words_for(span, kind_.type.bits()) * lanes_ * kWord / 8;
  const bool is_shared = kind_.group == span && span > run;
  const auto by_unit = [&](const char* name) {
    return T::alloc_fragment(name, {tiles.streams, lanes_}, T::float32);
  };
  const Buffer scales = is_shared ? by_unit("scales") : Buffer();
  const Buffer zeros = is_shared && zeros_ ? by_unit("zeros") : Buffer();
  const Value units = T::min(count, codes_.shape()[0] - first);
  const auto one_span = [&](const Value& number) {
    if (is_shared) {
      for (auto unit : T::serial(units)) {
        for (auto lane : T::Parallel(lanes_)) {
          const Place place{first + unit, number, 0, lane};
          scales(unit, lane) = scale(place, 0);
          if (zeros) zeros(unit, lane) = zero(place, 0);
        }
      }
    }
    for (auto part : T::serial(span / run)) {
      for (auto unit : T::serial(units)) {
        for_each_lane({first + unit, number, part}, [&](Place& place) {
          if (scales) place.scale.emplace(scales(unit, place.lane));
          if (zeros) place.zero.emplace(zeros(unit, place.lane));
          body(place, unit * lanes_ + place.lane);
        });
      }
    }
  };
  const auto stages = static_cast<int>(std::min(ceil_div(tiles.bytes_ahead, bytes), kMostStages));
  within(first, token, [&] {
    for (auto number : T::Pipelined(spans, {.num_stages = stages})) one_span(number);
  });
}

void CpuWeight::for_each_lane(Place place, const std::function<void(Place&)>& body) {
  if (kind_.type.is_float()) move_to_halves(place);
  for (auto lane : T::Parallel(lanes_)) {
    place.lane.rebind(lane);
    body(place);
  }
}

int64_t CpuWeight::words_for(int64_t columns, int bits) const {
  return ceil_div(columns / (kind_.is_sparse ? 2 : 1) * bits, int64_t{kWord});
}

Value CpuWeight::word(const Buffer& plane, int bits, Place& place, int64_t number) const {
  const std::pair key(plane.name(), number);
  if (const auto found = place.words.find(key); found != place.words.end()) return found->second;
  const Value first = place.span * words_for(span, bits) + place.run * words_for(run, bits);
  return place.words.emplace(key, T::let("word", plane(place.unit, first + number, place.lane)))
      .first->second;
}

Value CpuWeight::code(const Buffer& plane, DataType type, Place& place, int64_t number) {
  const int bits = type.bits();
  const int64_t first = number * bits / kWord;
  const int64_t shift = number * bits % kWord;
  Value field = word(plane, bits, place, first) >> shift;
  if (shift + bits > kWord)
    field.rebind(field | word(plane, bits, place, first + 1) << (kWord - shift));
  return T::reinterpret(T::cast(field, unsigned_type(bits)), type);
}

Value CpuWeight::four_codes(Place& place, int64_t number) {
  if (const auto found = place.codes.find(number); found != place.codes.end()) return found->second;
  const int bits = kind_.type.bits();
  const int64_t shift = number * bits % 8;
  const auto part = [&](int64_t i) { return word(codes_, bits, place, number * bits / 8 + i); };
  Value codes = part(0) >> shift;
  if (shift + bits > 8) {
    const int64_t low = (0xff >> shift) * int64_t{0x01010101};
    codes.rebind(T::let(
        "codes", (codes & word_of(low)) | (part(1) << (8 - shift) & word_of(0xffffffff - low))));
  }
  if (table_) {
    const auto level = [&](int place_in_word) {
      const Value index = codes >> place_in_word & word_of((1 << bits) - 1);
      return T::cast(levels_(T::cast(index, T::int32)), T::uint32);
    };
    codes.rebind(T::let("levels", level(0) | level(8) << 8 | level(16) << 16 | level(24) << 24));
  }
  place.codes.emplace(number, codes);
  return codes;
}

Value CpuWeight::of_group(const Buffer& tensor, const Buffer& blocks, const Place& place,
                          int64_t column) const {
  const Value group = place.span * (span / kind_.group) +
                      place.run * (span > kind_.group ? run / kind_.group : 0) +
                      column / kind_.group;
  const Value own = T::cast(tensor(place.unit, group, place.lane), T::float32);
  return blocks ? own * T::cast(blocks(place.unit, place.span, place.lane), T::float32) : own;
}

Value CpuWeight::scale(const Place& place, int64_t column) const {
  return place.scale ? *place.scale : of_group(scales_, block_scales_, place, column);
}

Value CpuWeight::zero(const Place& place, int64_t column) const {
  if (place.zero) return *place.zero;
  if (kind_.has_zeros) return of_group(zeros_, {}, place, column);
  return T::cast(kind_.byte_middle(), T::float32);
}

Value CpuWeight::minimum_of(const Place& place, int64_t column) const {
  return of_group(minimums_, block_minimums_, place, column);
}

Value CpuWeight::moved_to_half(const Buffer& plane, Place& place, int64_t number) {
  const int bits = kind_.type.bits();
  const int64_t at = number * bits / kHalf;
  const int64_t spare = kHalf - bits - number * bits % kHalf;
  const auto half = [](int64_t value) { return T::cast(value, T::uint16); };
  const Value first = word(plane, bits, place, at);
  const Value top = spare >= 0 ? first << half(spare)
                               : first >> half(-spare) | word(plane, bits, place, at + 1)
                                                             << half(kHalf + spare);
  // The sign fills the exponent's top bits, which the mask then clears.
  const int gap = cpu_half_type(kind_.type).exponent_bits() - kind_.type.exponent_bits();
  const int64_t mask = 0x8000 | ((1 << (bits - 1)) - 1) << (kHalf - bits - gap);
  return (T::cast(top, T::int16) >> T::cast(gap, T::int16)) & T::cast(mask, T::int16);
}

void CpuWeight::move_to_halves(Place place) {
  const int64_t pairs = run / (kind_.is_sparse ? 4 : 2);
  const std::vector<Value> shape = codes_.shape();
  const Buffer plane = T::view(codes_, {shape[0], shape[1], 2 * lanes_}, T::uint16);
  halves_ = T::alloc_shared("halves", {pairs, 2 * lanes_}, T::uint16);
  pairs_ = T::view(halves_, {pairs, lanes_}, T::uint32);
  for (auto lane : T::Parallel(2 * lanes_)) {
    place.lane.rebind(lane);
    for (int64_t pair = 0; pair < pairs; ++pair)
      halves_(pair, lane) = moved_to_half(plane, place, pair);
  }
}

Value CpuWeight::from_half(const Place& place, int64_t number) const {
  if (cpu_half_type(kind_.type) == T::float16) {
    const Value bits = halves_(number / 2, number % 2 * lanes_ + place.lane);
    return T::cast(T::reinterpret(bits, T::float16), T::float32);
  }
  const Value pair = pairs_(number / 2, place.lane);
  return T::reinterpret(number % 2 == 0 ? pair << kHalf : pair & word_of(0xffff0000), T::float32);
}

double CpuWeight::shortfall() const {
  // float16's is in the rows' factors.
  const bool is_short = kind_.type.is_float() && cpu_half_type(kind_.type) == T::bfloat16;
  return is_short ? bias_between(kind_.type, T::bfloat16) : 1;
}

std::vector<Value> CpuWeight::levels(Place& place, int64_t first) {
  const bool has_zero = kind_.has_bytes() || (kind_.type.is_integer() && !table_);
  const Value less = has_zero ? T::let("zero", zero(place, first)) : 0;
  const auto level = [&](int64_t number) -> Value {
    if (kind_.has_bytes()) {
      const Value bits = T::cast(four_codes(place, number / 4) >> number % 4 * 8, T::int32);
      return T::cast(bits & kind_.byte_mask(), T::float32) - less;
    }
    if (kind_.type.is_float()) return from_half(place, number);
    const Value stored = code(codes_, kind_.type, place, number);
    return table_ ? levels_(stored) : T::cast(stored, T::float32) - less;
  };
  std::vector<Value> values;
  for (int64_t column = first; column < first + std::min(kind_.group, run); ++column) {
    if (!kind_.is_sparse) {
      values.push_back(level(column));
      continue;
    }
    Value value = T::cast(0, T::float32);
    // The first of a pair is never in the last column, nor the second in the first.
    for (int64_t which = column % 4 == 3 ? 1 : 0; which < (column % 4 == 0 ? 1 : 2); ++which) {
      const int64_t number = column / 4 * 2 + which;
      const Value position = T::cast(code(positions_, unsigned_type(2), place, number), T::int32);
      value.rebind(T::if_then_else(position == column % 4, level(number), value));
    }
    values.push_back(value);
  }
  return values;
}

RoundedPieces::RoundedPieces(int64_t count, int64_t length, double top)
    : values(T::alloc_fragment("values", {count, length}, T::float32)),
      top_(top),
      sizes_(T::alloc_fragment("sizes", {count, length}, T::int32)),
      peaks_(T::alloc_fragment("peaks", {count}, T::int32)) {}

void RoundedPieces::read(const QuantProduct& product, const Value& row, const Value& column) {
  const std::vector<Value> shape = values.shape();
  for (auto [piece, i] : T::Parallel(shape[0], shape[1])) {
    const Value x = T::cast(product.x(row, column + piece * shape[1] + i), T::float32);
    const Value value = T::let("value", product.x_scales ? x * product.x_scales(row) : x);
    values(piece, i) = value;
    // As integers, sizes keep their order, and a NaN is the largest.
    sizes_(piece, i) = T::reinterpret(value, T::int32) & 0x7fffffff;
  }
  T::reduce_max(sizes_, peaks_);
}

Value RoundedPieces::step(const Value& piece) const {
  return T::reinterpret(peaks_(piece), T::float32) * (1 / top_);
}

Value RoundedPieces::exponent() const {
  Value peak = 0;
  for (int64_t piece = 0; piece < *peaks_.shape()[0].as_int(); ++piece)
    peak.rebind(T::max(peak, peaks_(piece)));
  return peak >> kMantissaBits;
}

Value RoundedPieces::rounded(const Value& piece, const Value& i) const {
  const Value peak = T::reinterpret(T::max(peaks_(piece), 1), T::float32);
  // Adding 1.5 × 2^23 rounds to nearest even, and leaves the integer in the low bits.
  return T::reinterpret(values(piece, i) / peak * top_ + 0x1.8p23, T::int32) - 0x4b400000;
}

}  // namespace smalti::programs
