// mma.sync and wgmma. Register operands are placed by the instruction table's layouts; matrices in
// shared memory are found by decoding their descriptors as the PTX manual defines them.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "emulate/cluster.h"
#include "interpret/semantics.h"

namespace smalti::emulate {
namespace {

constexpr int kPiece = 16;

/// Reads the elements of one type as float64.
class Decoder {
 public:
  /// Tensor cores read only the top 19 bits of a float32 input.
  Decoder(DataType type, bool is_input)
      : type_(type), keep_(type == kFloat32 && is_input ? ~uint64_t{0x1fff} : ~uint64_t{0}) {
    if (type == kFloat16) table_ = table_for<kFloat16.bits, kFloat16.exponent_bits>(type).data();
    if (type == kBFloat16) table_ = table_for<kBFloat16.bits, kBFloat16.exponent_bits>(type).data();
  }

  double operator()(const std::byte* place) const {
    if (table_ == nullptr) {
      return Scalar{type_, interpret::read_element(type_, place).bits & keep_}.as_double();
    }
    uint16_t code = 0;
    std::memcpy(&code, place, sizeof(code));
    return table_[code];
  }

 private:
  template <int kBits, int kExponentBits>
  static const std::vector<float>& table_for(DataType type) {
    static const std::vector<float> table = [type] {
      std::vector<float> values(size_t{1} << kBits);
      for (size_t code = 0; code < values.size(); ++code) {
        values[code] = static_cast<float>(Scalar{type, code}.as_double());
      }
      return values;
    }();
    return table;
  }

  DataType type_;
  uint64_t keep_;
  const float* table_ = nullptr;
};

/// A matrix in shared memory is made of 16-byte pieces, each a run along its contiguous axis.
struct Descriptor {
  int64_t start;
  int64_t leading;
  int64_t stride;
  int64_t width;  ///< Of a row of the swizzle pattern; 16 for none.

  explicit Descriptor(uint64_t bits)
      : start(field(bits, 0)),
        leading(field(bits, 16)),
        stride(field(bits, 32)),
        width(bits >> 62 == 0 ? kPiece : 256 >> (bits >> 62)) {}

  static int64_t field(uint64_t bits, int first) {
    return static_cast<int64_t>((bits >> first) & 0x3fff) << 4;
  }
  /// Whether a base offset or a reserved bit is set.
  static bool has_other_bits(uint64_t bits) { return (bits & 0x3fffc000c000c000) != 0; }

  /// The address of the piece that starts `bytes` along k, in row `mn`.
  int64_t k_major(int64_t mn, int64_t bytes) const {
    const int64_t along = width == kPiece ? bytes / kPiece * leading : bytes;
    return swizzled(start + mn / 8 * stride + mn % 8 * width + along);
  }
  /// The address of the piece that starts `bytes` along m or n, in row `k`.
  int64_t mn_major(int64_t k, int64_t bytes) const {
    const int64_t across = width == kPiece ? stride : leading;
    const int64_t down = width == kPiece ? leading : stride;
    return swizzled(start + bytes / width * across + bytes % width + k / 8 * down + k % 8 * width);
  }
  int64_t swizzled(int64_t address) const {
    return address ^ (((address >> 7) & (width / kPiece - 1)) << 4);
  }
};

}  // namespace

/// The part of an operand that one warp works on.
struct Cluster::Matrix {
  Matrix(int64_t rows, int64_t columns)
      : rows(rows), columns(columns), values(rows * columns), undefined(rows * columns) {}

  int64_t rows;
  int64_t columns;
  std::vector<double> values;
  std::vector<uint8_t> undefined;
};

Place Cluster::matrix_registers(size_t index) {
  const Operand& spec = step().instruction->operands[index];
  const Place place = place_operand(index);
  if (!place.uniform) fault("the registers of a matrix instruction are chosen by thread");
  check_bounds(place, kAllLanes, int64_t{spec.count} * spec.type.bytes(), 4);
  return place;
}

void Cluster::gather(size_t index, const Place& registers, int first_row, Matrix& matrix) {
  const DataType type = step().instruction->operands[index].type;
  const OperandPlaces& places = (*step().places)[index];
  const Decoder decode(type, index != 0);
  const int64_t start = registers.storage->offset + registers.offsets[0];
  const int first_thread = static_cast<int>(first_row / matrix.rows) * kWarp;
  for (int slot = 0; slot < places.slots; ++slot) {
    const int64_t byte = start + int64_t{slot} * type.bytes();
    Mask defined = kAllLanes;
    for (int i = 0; i < type.bytes(); ++i) defined &= warp_->defined[byte + i];
    for (int lane = 0; lane < kWarp; ++lane) {
      const int64_t element =
          places.elements[(first_thread + lane) * places.slots + slot] - first_row * matrix.columns;
      matrix.values.at(element) = decode(warp_->registers_of(lane) + byte);
      matrix.undefined[element] = (defined & lane_bit(lane)) == 0 ? 1 : 0;
    }
  }
}

/// Every warp counts as reading the whole matrix, since the manual promises nothing finer.
void Cluster::gather_shared(size_t index, bool transposed, int first_row, Matrix& matrix) {
  const Instruction& instruction = *step().instruction;
  const DataType type = instruction.operands[index].type;
  const auto bits = static_cast<uint64_t>(uniform_operand(index));
  if (Descriptor::has_other_bits(bits)) {
    fault(fmt::format("the matrix descriptor {:#018x} has a base offset or reserved bits", bits));
  }
  const Descriptor descriptor(bits);
  const Decoder decode(type, true);
  const Node& source = *step().operands[index];
  const Storage* tile = source.op == Op::Load ? nullptr : source.storage;
  const int64_t first = kSharedBase + (tile != nullptr ? tile->offset : 0);
  const int64_t size = tile != nullptr ? tile->bytes : program_.kernel.launch.shared_bytes;
  const bool is_a = index == 1;
  const int64_t mn_extent = instruction.space[is_a ? 0 : 1];
  const int64_t k_extent = instruction.space[2] / (is_a && instruction.is_sparse ? 2 : 1);
  const int bytes = type.bytes();
  for (int64_t line = 0; line < (transposed ? k_extent : mn_extent); ++line) {
    for (int64_t run = 0; run < (transposed ? mn_extent : k_extent); run += kPiece / bytes) {
      const int64_t offset = (transposed ? descriptor.mn_major(line, run * bytes)
                                         : descriptor.k_major(line, run * bytes)) -
                             first;
      if (offset < 0 || offset + kPiece > size) {
        fault(fmt::format("out of bounds: a wgmma by {} reads {}, through the descriptor {:#018x}",
                          who(kAllLanes), describe(tile, offset), bits));
      }
      const std::byte* piece = touch(tile, offset, kPiece, 0, Use::Read, {Track::Matrix});
      for (int64_t i = 0; i < kPiece / bytes; ++i) {
        const int64_t mn = (transposed ? run + i : line) - first_row;
        const int64_t k = transposed ? line : run + i;
        if (is_a && (mn < 0 || mn >= matrix.rows)) continue;
        matrix.values[is_a ? mn * k_extent + k : k * mn_extent + mn] = decode(piece + i * bytes);
      }
    }
  }
  if (warp_->first_thread % 128 == 0) counts().shared_bytes_read += mn_extent * k_extent * bytes;
}

/// Only wgmmas of one shape may follow each other on an accumulator with no fence or wait between.
void Cluster::start_async_use(size_t index, const Place& registers) {
  Warp& warp = *warp_;
  const Instruction& instruction = *step().instruction;
  const Operand& spec = instruction.operands[index];
  const int64_t start = registers.storage->offset + registers.offsets[0];
  const Time completed = warp.order.completed(Track::Matrix, 0);
  for (int64_t byte = 0; byte < int64_t{spec.count} * spec.type.bytes(); byte += 4) {
    RegisterUse& known = warp.register_uses[(start + byte) / 4];
    const auto name = [&] { return describe(registers.storage, registers.offsets[0] + byte); };
    if (warp.matrix_fence == 0 || known.written > warp.matrix_fence ||
        (spec.written && known.read > warp.matrix_fence)) {
      fault(
          fmt::format("missing wgmma fence: {} start a wgmma on {}, with no fence since they last "
                      "used it",
                      who(kAllLanes), name()));
    }
    const bool chained = spec.written && known.matrix_written > completed &&
                         program_.steps[known.matrix_step].instruction->space == instruction.space;
    if ((known.matrix_written > completed && !chained) ||
        (spec.written && known.matrix_read > completed)) {
      fault(fmt::format("race on {}: {} start a wgmma on it while the one at {} is in flight",
                        name(), who(kAllLanes), where(known.matrix_step)));
    }
    (spec.written ? known.matrix_written : known.matrix_read) = warp.order.now();
    known.matrix_step = static_cast<int>(warp.step);
  }
}

void Cluster::multiply_accumulate() {
  require_whole_warp();
  const Instruction& instruction = *step().instruction;
  if (warp_->live != kAllLanes) fault(instruction.name + " needs a warp of 32 threads");
  const bool is_async = instruction.meaning == Meaning::AsyncMultiplyAccumulate;
  const int64_t m = instruction.space[0] / (is_async ? 4 : 1);
  const int64_t n = instruction.space[1];
  const int64_t k = instruction.space[2];
  const int warp_in_group = is_async ? warp_->first_thread / kWarp % 4 : 0;
  const auto first_row = static_cast<int>(warp_in_group * m);
  const auto flag = [&](std::string_view name, bool otherwise) {
    const auto found = std::ranges::find(instruction.operands, name, &Operand::name);
    if (found == instruction.operands.end()) return otherwise;
    return uniform_operand(found - instruction.operands.begin()) != 0;
  };
  const int64_t kept = instruction.is_sparse ? k / 2 : k;
  std::array matrices{Matrix(m, n), Matrix(m, kept), Matrix(k, n), Matrix(m, k / kMetadataColumns)};
  for (size_t which = 0; which < (instruction.is_sparse ? 4 : 3); ++which) {
    const size_t index = which < 3 ? which : instruction.operands.size() - 1;
    const Operand& spec = instruction.operands[index];
    const int row = index == 2 ? 0 : first_row;
    if (spec.is_descriptor) {
      gather_shared(index, flag("transpose_" + spec.name, false), row, matrices[which]);
      continue;
    }
    const Place registers = matrix_registers(index);
    if (is_async) {
      start_async_use(index, registers);
    } else {
      use_registers(registers, kAllLanes, int64_t{spec.count} * spec.type.bytes(),
                    spec.written ? Use::Write : Use::Read);
    }
    if (index != 0 || flag("accumulate", true)) gather(index, registers, row, matrices[which]);
  }

  auto& [d, a, b, metadata] = matrices;
  std::vector<uint8_t> undefined_columns(n);
  for (int64_t i = 0; i < k * n; ++i) undefined_columns[i % n] |= b.undefined[i];
  for (int64_t i = 0; i < m; ++i) {
    uint8_t undefined_row = 0;
    double* sums = &d.values[i * n];
    for (int64_t p = 0; p < kept; ++p) {
      undefined_row |= a.undefined[i * kept + p];
      int64_t column = p;
      if (instruction.is_sparse) {
        const int64_t word = i * metadata.columns + 2 * p / kMetadataColumns;
        undefined_row |= metadata.undefined[word];
        column = p / 2 * 4 + (std::llround(metadata.values[word]) >> 2 * p % kMetadataColumns) % 4;
      }
      const double left = a.values[i * kept + p];
      const double* right = &b.values[column * n];
      for (int64_t j = 0; j < n; ++j) sums[j] += left * right[j];
    }
    for (int64_t j = 0; j < n; ++j) d.undefined[i * n + j] |= undefined_row | undefined_columns[j];
  }

  const DataType type = instruction.operands[0].type;
  const OperandPlaces& places = (*step().places)[0];
  const Place registers = matrix_registers(0);
  for (int slot = 0; slot < places.slots; ++slot) {
    const int64_t byte =
        registers.storage->offset + registers.offsets[0] + int64_t{slot} * type.bytes();
    Mask defined = 0;
    for (int lane = 0; lane < kWarp; ++lane) {
      const int64_t element =
          places.elements[(warp_in_group * kWarp + lane) * places.slots + slot] - first_row * n;
      const double sum = d.values[element];
      interpret::write_element(warp_->registers_of(lane) + byte,
                               type.is_float() ? Scalar::from_double(type, sum)
                                               : Scalar::from_int(type, std::llround(sum)));
      if (d.undefined[element] == 0) defined |= lane_bit(lane);
    }
    std::fill_n(&warp_->defined[byte], type.bytes(), defined);
  }
  warp_->matrix_products += is_async ? 1 : 0;
  ++changes_;
}

void Cluster::wait_for_matrices() {
  require_whole_warp();
  std::deque<Time>& pending = warp_->matrix_groups;
  for (const auto allowed = static_cast<size_t>(uniform_operand(0)); pending.size() > allowed;) {
    warp_->order.complete(Track::Matrix, 0, pending.front());
    pending.pop_front();
  }
}

}  // namespace smalti::emulate
