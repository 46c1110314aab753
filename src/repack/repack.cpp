#include "repack/repack.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "cpu/products/byte_dots.h"
#include "language/boundary.h"
#include "runtime/thread_pool.h"

namespace smalti {
namespace {

using programs::QuantKind;

/// The greatest size of a level, less any zero point.
double reach_of(const quant::Format& format) {
  const quant::Rounder levels(format);
  return format.has_zeros ? levels.highest() - levels.lowest()
                          : std::max(levels.highest(), -levels.lowest());
}

void check_rounding(const quant::Format& format, const QuantKind& kind) {
  std::vector<float> levels = format.levels();
  if (format.has_zeros) {
    levels.resize(2 * levels.size() - 1);
    std::iota(levels.begin(), levels.end(), -reach_of(format));
  }
  const auto fits = [&](float level) {
    return !std::isfinite(level) ||
           Scalar::from_double(inner_type(kind.operand), level).as_double() == level;
  };
  if (!std::ranges::all_of(levels, fits)) {
    throw ArgumentError(fmt::format(
        "quant_matmul: {0} activations need weights that {0} holds exactly, and {1}{2} is not such",
        kind.operand.name, format.table.empty() ? format.type.name() : "this table",
        format.has_zeros ? " less a zero point" : ""));
  }
  if (kind.has_minimums) {
    throw ArgumentError("quant_matmul: activations of 8 bits need a weight without minimums");
  }
  if (kind.group < 32) {
    throw ArgumentError("quant_matmul: activations of 8 bits need groups of a multiple of 32");
  }
}

class Repacker {
 public:
  Repacker(const quant::Weight& weight, const Machine& machine, const Upload& upload)
      : weight_(weight),
        format_(weight.format),
        upload_(upload),
        is_gpu_(machine.kind == MachineKind::Gpu),
        has_byte_dots_(cpu::has_byte_dots(machine)),
        unit_rows_(is_gpu_ ? programs::kGpuUnitRows
                           : (machine.has("avx512") ? 16 : (machine.has("avx2") ? 8 : 4))),
        units_(ceil_div(weight.rows, unit_rows_)) {}

  RepackedWeight run(QuantKind kind) {
    const int64_t most = is_gpu_ ? programs::kLargestGpuGroup : programs::kLargestCpuGroup;
    kind.group = format_.group > 0 ? std::gcd(format_.group, most) : most;
    if (kind.rounds_x()) check_rounding(format_, kind);
    kind.row_multiple = is_gpu_ && weight_.rows % 8 == 0 ? 8 : 1;
    choose_types(kind);
    kind.type = outer_type(type_);
    kind.scale = outer_type(scale_);
    kind.has_exponent_scales = is_gpu_ && scale_ == kBFloat16 && kind.gpu_fields() == 1 &&
                               format_.scale_type.mantissa_bits() == 0;
    out_ = {kind, weight_.experts, weight_.rows, weight_.columns, unit_rows_};
    add_plane(weight_.codes, recoding());
    if (format_.is_sparse) add_plane(weight_.positions, {0, 1, 2, 3});
    choose_factors();
    kind.block > 0 ? add_blocks() : add_groups();
    out_.tensors.push_back(upload_(factors_.data(), {std::ssize(factors_)}, kFloat32));
    if (kind.has_table) add_table();
    if (!weight_.order.empty())
      out_.order = upload_(weight_.order.data(), {weight_.columns}, kInt32);
    return out_;
  }

 private:
  /// Such a float is multiplied as an integer.
  bool is_evenly_spaced() const {
    return format_.type.is_float() && format_.type.exponent_bits == 1;
  }

  /// The kernel's code for each of the weight's.
  std::vector<uint8_t> recoding() const {
    const int count = 1 << format_.type.bits;
    std::vector<uint8_t> codes;
    for (int code = 0; code < count; ++code) {
      const bool is_negative = is_evenly_spaced() && code >= count / 2;
      codes.push_back((is_negative ? (count + count / 2 - code) % count : code) ^ flip_);
    }
    return codes;
  }

  /// For a few levels that are small multiples of one of them.
  bool choose_byte_table(QuantKind& kind) {
    if (!has_byte_dots_ || kind.is_sparse || type_.bits > 4 ||
        (type_.is_integer() && !kind.has_table))
      return false;
    const std::vector<float> levels = format_.levels();
    double unit = reach_of(format_);
    for (const float level : levels)
      unit = level == 0 ? unit : std::min<double>(unit, std::fabs(level));
    const auto is_whole = [&](float level) { return std::fmod(level, unit) == 0; };
    if (reach_of(format_) > 127 * unit || !std::ranges::all_of(levels, is_whole)) return false;
    level_unit_ = unit;
    kind.table_reach = std::lround(reach_of(format_) / unit);
    kind.has_table = true;
    type_ = DataType::unsigned_integer(type_.bits);
    return true;
  }

  void choose_types(QuantKind& kind) {
    type_ = format_.type;
    scale_ = format_.scale_type.bits < 16 ? kBFloat16 : format_.scale_type;
    if (is_evenly_spaced()) {
      level_unit_ = format_.levels()[1];
      type_ = DataType::integer(type_.bits);
    }
    if (choose_byte_table(kind)) return;
    // A weight has no code for NaN or infinity, so nothing need look for them.
    if (type_.is_emulated()) type_.specials = Specials::None;
    // A CPU looks a code up in one step, if the table fits in a vector, or in two of AVX-512.
    if (!is_gpu_ && type_.is_float() && 1 << type_.bits <= (unit_rows_ == 16 ? 32 : unit_rows_)) {
      kind.has_table = true;
      type_ = DataType::unsigned_integer(type_.bits);
    }
    if (type_.is_integer() && !kind.has_table) {
      // Flipping the top bit adds or takes away half the range, of a code and its zero point alike.
      const bool is_signed = is_gpu_ && !format_.has_zeros;
      if (is_signed != type_.is_signed()) flip_ = 1 << (type_.bits - 1);
      type_.kind = is_signed ? TypeKind::Int : TypeKind::UInt;
    }
    if (!is_gpu_) {
      if (type_.is_float() && programs::cpu_half_type(outer_type(type_)) == v1::float16)
        level_unit_ = programs::bias_between(outer_type(type_), v1::float16);
    } else {
      const bool outgrows = type_.is_float() && reach_of(format_) >= 0x1p16;
      scale_ = outgrows ? kBFloat16 : inner_type(kind.result);
    }
    if (kind.has_table && !kind.rounds_x())
      level_unit_ = std::ldexp(1, std::ilogb(reach_of(format_)));
  }

  /// The weight's row for a row of the padded units, or -1.
  int64_t source_row(int64_t padded) const {
    const int64_t row = padded % (units_ * unit_rows_);
    return row < weight_.rows ? padded / (units_ * unit_rows_) * weight_.rows + row : -1;
  }

  void add_plane(const quant::Plane& plane, const std::vector<uint8_t>& recoded) {
    const programs::Unit unit = !is_gpu_ ? cpu_unit(out_.kind, plane.bits, unit_rows_)
                                : &plane == &weight_.positions ? programs::gpu_positions_unit()
                                                               : gpu_unit(out_.kind, plane.bits);
    const v1::layout::Layout& layout = unit.layout;
    const int64_t across = ceil_div(plane.columns, layout.shape()[1]);
    const int64_t pitch = across * layout.shape()[1];
    const int64_t holders = unit.holders();
    std::vector<int64_t> places;
    for (int64_t holder = 0; holder < holders; ++holder) {
      for (int64_t slot = 0; slot < layout.slots(); ++slot) {
        const Shape index = layout.index(holder * (layout.threads() / holders), slot);
        places.push_back(index[0] * pitch + index[1]);
      }
    }
    const int64_t piece = unit.piece / 8;
    const int64_t unit_bytes = unit.pieces() * holders * piece;
    const int64_t all_units = weight_.experts * units_;
    std::vector<uint8_t> bytes(all_units * across * unit_bytes);
    parallel_for(all_units, [&](int64_t begin, int64_t end) {
      std::vector<uint8_t> codes(unit_rows_ * pitch);
      std::vector<uint8_t> own(unit.pieces() * unit.piece / plane.bits);
      quant::Plane stream(plane.bits, 1, std::ssize(own));
      stream.bytes.resize(unit.pieces() * piece);
      const int64_t slots = layout.slots();
      const int64_t width = layout.shape()[1];
      for (int64_t number = begin; number < end; ++number) {
        read_unit(plane, number, codes);
        for (int64_t turn = 0; turn < across * holders; ++turn) {
          const uint8_t* corner = &codes[turn / holders * width];
          const int64_t* place = &places[turn % holders * slots];
          for (int64_t slot = 0; slot < slots; ++slot) own[slot] = recoded[corner[place[slot]]];
          stream.write_row(0, own);
          uint8_t* to =
              &bytes[(number * across + turn / holders) * unit_bytes + turn % holders * piece];
          for (size_t from = 0; from < stream.bytes.size(); from += piece) {
            if (piece == 1) to[from * holders] = stream.bytes[from];
            if (piece > 1) std::memcpy(to + from * holders, &stream.bytes[from], piece);
          }
        }
      }
    });
    out_.tensors.push_back(
        is_gpu_ ? upload_(bytes.data(), {all_units, across, unit.pieces(), holders * piece / 2},
                          kUInt16)
                : upload_(bytes.data(), {all_units, across * unit.pieces(), unit_rows_}, kUInt32));
  }

  void read_unit(const quant::Plane& plane, int64_t number, std::span<uint8_t> codes) const {
    std::ranges::fill(codes, 0);
    for (int64_t i = 0; i < unit_rows_; ++i) {
      const int64_t row = source_row(number * unit_rows_ + i);
      if (row >= 0)
        plane.read_row(row, codes.subspan(i * (codes.size() / unit_rows_), plane.columns));
    }
  }

  /// A GPU's codes are signed, so what it adds to a group is the weight at the middle code.
  double middle_of(int64_t row, int64_t group) const {
    return double{weight_.scale_of(row, group)} * flip_ - weight_.minimum_of(row, group);
  }

  /// Each row's sums are multiplied by a factor, so that its weights can sit high in float16's
  /// narrow range.
  void choose_factors() {
    const double reach = std::max(reach_of(format_) / level_unit_, 1.0);
    for (int64_t padded = 0; padded < weight_.experts * units_ * unit_rows_; ++padded) {
      const int64_t row = source_row(padded);
      double size = 0;
      for (int64_t group = 0; is_gpu_ && row >= 0 && group < weight_.groups(); ++group) {
        size = std::max<double>({size, std::fabs(weight_.scale_of(row, group)),
                                 std::fabs(weight_.minimum_of(row, group)) / reach});
      }
      double divisor = 1;
      if (is_gpu_ && size > 0) {
        // One scale for the row need not be rounded at all.
        const double top = out_.kind.result == v1::float16 ? 0x1p14 : 1;
        divisor = weight_.groups() == 1 ? size : std::ldexp(1, std::ilogb(size));
        divisor = std::max(divisor * std::ldexp(1, std::ilogb(reach) + 1) / top, 0x1p-126);
      }
      divisors_.push_back(divisor);
      factors_.push_back(static_cast<float>(divisor * weight_.factor * level_unit_));
    }
  }

  /// Scales and zeros: (unit, group, row). A GPU has them side by side, with rows r and r + 8 too.
  void add_groups() {
    const QuantKind& kind = out_.kind;
    const int64_t span = is_gpu_ ? kind.group : kind.cpu_span();
    const int64_t groups = round_up(weight_.columns, span) / kind.group;
    const int64_t all_units = weight_.experts * units_;
    const int64_t fields = is_gpu_ ? kind.gpu_fields() : 1;
    const DataType field = is_gpu_ ? inner_type(kind.gpu_field()) : scale_;
    const int64_t width = field.bytes() * fields;
    const double boost = is_gpu_ ? kind.gpu_scale_boost() : 1;
    const int dropped = kind.has_exponent_scales ? programs::kBrainMantissaBits : 0;
    std::vector<uint8_t> scales(all_units * groups * unit_rows_ * width);
    std::vector<uint8_t> zeros(is_gpu_ ? 0 : all_units * groups * unit_rows_);
    parallel_for(all_units * unit_rows_, [&](int64_t begin, int64_t end) {
      std::vector<uint8_t> points(weight_.zeros.columns);
      for (int64_t padded = begin; padded < end; ++padded) {
        const int64_t row = source_row(padded);
        if (row < 0) continue;
        weight_.zeros.read_row(weight_.scale_row(row), points);
        const int64_t i = padded % unit_rows_;
        for (int64_t group = 0; group * kind.group < weight_.columns; ++group) {
          const int64_t source = group * kind.group / weight_.group_length();
          const int64_t at = (padded / unit_rows_ * groups + group) * unit_rows_ +
                             (is_gpu_ ? i % 8 * 2 + i / 8 : i);
          const double scale = weight_.scale_of(row, source) / divisors_[padded] * boost;
          const uint64_t bits = Scalar::from_double(scale_, scale).bits >> dropped;
          std::memcpy(&scales[at * width], &bits, field.bytes());
          if (kind.has_zeros)
            (is_gpu_ ? scales[at * width + 2] : zeros[at]) = points[source] ^ flip_;
          if (!kind.has_minimums) continue;
          const Scalar middle =
              Scalar::from_double(scale_, middle_of(row, source) / divisors_[padded]);
          std::memcpy(&scales[at * width + 2], &middle.bits, 2);
        }
      }
    });
    const Shape shape = is_gpu_ ? Shape{all_units, groups * unit_rows_ * fields}
                                : Shape{all_units, groups, unit_rows_};
    out_.tensors.push_back(upload_(scales.data(), shape, field));
    if (!is_gpu_ && kind.has_zeros) out_.tensors.push_back(upload_(zeros.data(), shape, kUInt8));
  }

  /// Values that `type` holds exactly, some for each row, as (unit, value, row).
  void add_by_units(const std::vector<float>& values, DataType type) {
    const int64_t count = std::ssize(values) / weight_.all_rows();
    const int64_t all_units = weight_.experts * units_;
    std::vector<uint8_t> bytes(all_units * count * unit_rows_ * type.bytes());
    parallel_for(all_units * unit_rows_, [&](int64_t begin, int64_t end) {
      for (int64_t padded = begin; padded < end; ++padded) {
        const int64_t row = source_row(padded);
        for (int64_t i = 0; row >= 0 && i < count; ++i) {
          const int64_t at = (padded / unit_rows_ * count + i) * unit_rows_ + padded % unit_rows_;
          const Scalar value = Scalar::from_double(type, values[row * count + i]);
          std::memcpy(&bytes[at * type.bytes()], &value.bits, type.bytes());
        }
      }
    });
    out_.tensors.push_back(upload_(bytes.data(), {all_units, count, unit_rows_}, type));
  }

  void add_blocks() {
    add_by_units(weight_.scales, kInt8);
    add_by_units(weight_.block_scales, scale_);
    if (!format_.has_minimums) return;
    add_by_units(weight_.minimums, kInt8);
    add_by_units(weight_.block_minimums, scale_);
  }

  void add_table() {
    const auto middle = static_cast<double>(out_.kind.table_reach);
    const DataType type = is_gpu_ ? scale_ : (middle > 0 ? kUInt8 : kFloat32);
    std::vector<float> table = format_.levels();
    if (middle > 0) table.resize(16);
    std::vector<uint8_t> bytes(table.size() * type.bytes());
    for (size_t code = 0; code < table.size(); ++code) {
      const Scalar level = Scalar::from_double(
          type, middle > 0 ? table[code] / level_unit_ + middle : table[code] / level_unit_);
      std::memcpy(&bytes[code * type.bytes()], &level.bits, type.bytes());
    }
    out_.tensors.push_back(upload_(bytes.data(), {std::ssize(table)}, type));
  }

  const quant::Weight& weight_;
  const quant::Format& format_;
  const Upload& upload_;
  bool is_gpu_;
  bool has_byte_dots_;
  int64_t unit_rows_;
  int64_t units_;   ///< Of an expert.
  DataType type_;   ///< Of the codes, as the kernel reads them.
  DataType scale_;  ///< Likewise, of the scales.
  uint8_t flip_ = 0;
  double level_unit_ = 1;  ///< What a level of 1 in the kernel stands for.
  std::vector<double> divisors_;
  std::vector<float> factors_;
  RepackedWeight out_;
};

}  // namespace

RepackedWeight repack_weight(const quant::Weight& weight, const Machine& machine, QuantKind kind,
                             const Upload& upload) {
  const quant::Format& format = weight.format;
  kind.has_zeros = format.has_zeros;
  kind.has_minimums = format.has_minimums;
  kind.has_table = !format.table.empty();
  kind.is_sparse = format.is_sparse;
  kind.block = machine.kind == MachineKind::Gpu ? 0 : format.block;
  return Repacker(weight, machine, upload).run(kind);
}

}  // namespace smalti
