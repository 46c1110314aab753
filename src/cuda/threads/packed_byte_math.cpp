#include "cuda/threads/packed_byte_math.h"

#include <algorithm>
#include <bit>

namespace smalti::cuda {
namespace {

constexpr int kNibble = 4;
constexpr int kByte = 8;

Expr in_each_byte(uint32_t bits) { return word_constant((bits & 0xff) * 0x01010101); }

/// The one argument that is not a constant, if there is such.
Expr only_variable_of(const Expr& node) {
  const auto varies = [](const Expr& each) { return each.op() != Op::Constant; };
  if (node.op() < Op::Cast || std::ranges::count_if(node->args, varies) != 1) return {};
  return *std::ranges::find_if(node->args, varies);
}

}  // namespace

std::optional<ByteQuads::Fields> ByteQuads::fields_of(const Four& values, int most_bits) {
  Fields fields;
  for (size_t i = 0; i < fields.size(); ++i) {
    if (!values[i].defined() || values[i].type() != values[0].type()) return std::nullopt;
    if (values[i].type().bits > kWord || values[i].type().is_bool()) return std::nullopt;
    fields[i] = is_small_integer(values[i]) ? field_of(values[i]) : all_bits(values[i]);
    if (fields[i].bits > most_bits || fields[i].bits != fields[0].bits ||
        fields[i].is_signed != fields[0].is_signed)
      return std::nullopt;
  }
  return fields;
}

std::vector<ByteQuads::Piece> ByteQuads::pieces_of(const Fields& fields, int stride) {
  std::vector<Piece> pieces;
  int place = 0;
  for (const Field& field : fields) {
    Window from = word_with(field);
    from.place -= place;
    auto piece = std::ranges::find_if(pieces, [&](const Piece& each) {
      return each.from.place == from.place && same(each.from.word, from.word);
    });
    if (piece == pieces.end()) piece = pieces.insert(piece, {from});
    piece->mask |= ((1U << field.bits) - 1) << place;
    place += stride;
  }
  return pieces;
}

Expr ByteQuads::gathered(const Fields& fields, int stride, uint32_t flipped) {
  uint32_t flips = 0;
  for (int place = 0; place < kWord; place += stride) flips |= flipped << place;
  const std::vector<Piece> pieces = pieces_of(fields, stride);
  // `prmt` reads only four digits. Flipping them first serves the word's other half too.
  const auto& [word, start] = pieces[0].from;
  if (stride == kNibble && pieces[0].mask == 0xffff && start % kNibble == 0)
    return (word ^ word_constant(flips)) >> start;
  Expr all = word_constant(flips);
  for (const auto& [from, mask] : pieces)
    all = compute("and_xor", {shifted_left(from.word, -from.place), word_constant(mask), all});
  return all;
}

Expr ByteQuads::picked(uint64_t bytes, const Expr& codes) {
  if (bytes == 0) return word_constant(0);
  // `prmt` takes one constant. The assembler would load the other anew for each, unless it cannot
  // tell that it is one.
  Expr low = word_constant(bytes);
  if (state_.has_producer)
    low = compute("and_xor", {cast(kUInt32, state_.warp), word_constant(1U << (kWord - 1)), low});
  return compute("pick_bytes", {low, word_constant(bytes >> kWord), codes});
}

/// A code above 7 gives the top bit of an entry in all of its byte, so no entry may have that bit.
Expr ByteQuads::looked_up(const std::array<uint8_t, 8>& table, const Expr& codes) {
  const auto entries = std::bit_cast<uint64_t>(table);
  constexpr uint64_t kLowest = 0x0101010101010101;
  if ((entries & kLowest << 7) == 0) return picked(entries, codes);
  return picked((entries & ~kLowest) >> 1, codes) * word_constant(2) +
         picked(entries & kLowest, codes);
}

Expr ByteQuads::looked_up(const Four& values) {
  Four codes = values;
  std::optional<Fields> fields;
  while (!(fields = fields_of(codes, kNibble))) {
    if (std::ranges::any_of(codes, [](const Expr& each) { return !each.defined(); })) return {};
    std::ranges::transform(codes, codes.begin(), only_variable_of);
  }
  const int count = 1 << (*fields)[0].bits;
  const DataType type = codes[0].type();
  std::array<std::array<uint8_t, 8>, 2> tables{};
  for (int code = 0; code < count; ++code) {
    const bool is_negative = type.is_integer() && (*fields)[0].is_signed && 2 * code >= count;
    const Expr given = constant(Scalar::from_bits(type, is_negative ? code - count : code));
    uint8_t& entry = tables[code / 8][code % 8];
    for (size_t i = 0; i < values.size(); ++i) {
      const std::function<Expr(const Expr&)> at_code = [&](const Expr& node) {
        if (node.get() == codes[i].get()) return given;
        std::vector<Expr> args = node->args;
        std::ranges::transform(args, args.begin(), at_code);
        return args.empty() ? node : with_args(node, args);
      };
      const Expr value = at_code(values[i]);
      if (value.op() != Op::Constant || (i > 0 && entry != (value->bits & 0xff))) return {};
      entry = value->bits;
    }
  }
  const Expr first = gathered(*fields, kNibble, 0);
  if (count > 8)
    return looked_up(tables[0], first) + looked_up(tables[1], gathered(*fields, kNibble, 8));
  return picked(std::bit_cast<uint64_t>(tables[0]), first);
}

Expr ByteQuads::as_integers(const Four& values, size_t most_pieces) {
  if (!values[0].type().is_integer()) return {};
  Four codes = values;
  Expr less = int_constant(kUInt32, 0);
  const auto are_all = [&](Op op) {
    return std::ranges::all_of(codes, [&](const Expr& each) {
      return each.op() == op && is_small_integer(each.arg(0)) && each.type().bits >= kByte;
    });
  };
  const auto descend = [&] {
    for (Expr& each : codes) each = Expr(each.arg(0));
  };
  const auto have_one_second = [&] {
    return std::ranges::all_of(
        codes, [&](const Expr& each) { return same(each.arg(1), codes[0].arg(1)); });
  };
  while (are_all(Op::Cast) || are_all(Op::Reinterpret)) descend();
  if (are_all(Op::Sub) && have_one_second()) {
    const Field zero = field_of(codes[0].arg(1));
    if (zero.is_signed || zero.bits >= kByte) return {};
    less = cast(kUInt32, codes[0].arg(1));
    descend();
  }
  const std::optional<Fields> fields = fields_of(codes, kByte);
  if (!fields || codes[0].type().bits < (*fields)[0].bits) return {};
  const int bits = (*fields)[0].bits;
  const bool is_signed = (*fields)[0].is_signed;
  if (pieces_of(*fields, kByte).size() > most_pieces) return {};
  if (less.is_int(0) && (!is_signed || bits == kByte)) return gathered(*fields, kByte, 0);
  if (bits == kByte || (is_signed && !less.is_int(0))) return {};
  // With 128 added, no byte borrows from the next.
  const uint32_t top = is_signed ? 1U << (bits - 1) : 0;
  const Expr raised = in_each_byte(0x80 - top) - less * in_each_byte(1);
  return (gathered(*fields, kByte, top) + raised) ^ in_each_byte(0x80);
}

Expr ByteQuads::quad(const Four& values) {
  Expr word = as_integers(values, 1);
  if (!word.defined()) word = looked_up(values);
  return word.defined() ? word : as_integers(values, values.size());
}

}  // namespace smalti::cuda
