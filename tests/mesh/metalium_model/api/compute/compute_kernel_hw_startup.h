// The compute API. One thread plays the unpacker, the units and the packer.
#pragma once

#include "vector_unit.h"

#define TRISC_PACK
#define UNPACK(call) call
#define PACK(call)  // These only configure the packer, or wait.
#define MATH(call) call

constexpr bool DST_ACCUM_MODE = true;
enum class EltwiseBinaryType { ELWADD, ELWSUB, ELWMUL };
enum class EltwiseBinaryReuseDestType { NONE };
enum class BroadcastType { NONE, ROW, COL, SCALAR };
enum class Transpose { None };
enum class PoolType { MAX };
enum class ReduceDim { REDUCE_ROW, REDUCE_COL };

namespace model {

/// Where an element of a square lies: in one of four 16×16 faces.
constexpr int in_faces(int row, int column) {
  return row / 16 * 512 + column / 16 * 256 + row % 16 * 16 + column % 16;
}

/// A float16 here has no infinities, and neither format has subnormal numbers.
inline float read(const Ring& pages, const uint8_t* square, int element) {
  if (const int width = pages.block_bits) {
    const int code = square[64 + element * width / 8] >> element * width % 8;
    const int size = code & ((1 << (width - 1)) - 1);
    const float value = std::ldexp(size, square[element / 16] - 127 - (width - 2));
    return (code >> (width - 1) & 1) == 0 ? value : size == 0 ? -INFINITY : -value;
  }
  const uint32_t bytes = pages.page_bytes / 1024;
  uint32_t bits = 0;
  std::memcpy(reinterpret_cast<char*>(&bits) + 4 - bytes, square + element * bytes, bytes);
  if (!pages.is_half) return std::bit_cast<float>(bits);
  const float size = (bits & 0x7c000000) == 0
                         ? 0
                         : std::bit_cast<float>(((bits & 0x7fffffff) >> 3) + (112U << 23));
  return bits >> 31 != 0 ? -size : size;
}

inline void write(const Ring& pages, uint8_t* square, int element, float value) {
  const uint32_t bytes = pages.page_bytes / 1024;
  auto bits = std::bit_cast<uint32_t>(value);
  if (pages.is_half) {
    const uint32_t size = std::bit_cast<uint32_t>(std::fmin(std::fabs(value), 131008.F));
    bits = (bits & 0x80000000) | (size < 113U << 23 ? 0 : (size - (112U << 23)) << 3);
  }
  if (bytes == 2) bits += 0x8000;
  std::memcpy(square + element * bytes, reinterpret_cast<char*>(&bits) + 4 - bytes, bytes);
}

/// What a call is set up for: its name, the formats of its buffers, and its shape.
inline std::string setting(const std::string& name, uint32_t a, uint32_t b, uint32_t shape = 0) {
  return name + " " + std::to_string(ring(a).page_bytes) + " " +
         std::to_string(ring(b).page_bytes) + " " + std::to_string(shape);
}

inline void begin(const std::string& name, uint32_t a, uint32_t b, uint32_t shape = 0) {
  count("begin_" + name);
  self->prepared = setting(name, a, b, shape);
}

inline void call(const std::string& name, uint32_t a, uint32_t b, uint32_t shape = 0) {
  count(name);
  require(self->prepared == setting(name, a, b, shape), "the units are set up for another call");
}

inline std::string name_of_pairs(EltwiseBinaryType type, BroadcastType broadcast) {
  const std::string name = std::array{"add", "subtract", "multiply"}[static_cast<int>(type)];
  return name + std::array{"", "_broadcast_row", "_broadcast_column",
                           "_broadcast_scalar"}[static_cast<int>(broadcast)];
}
template <ReduceDim kAxis>
constexpr const char* kMaximum = kAxis == ReduceDim::REDUCE_ROW ? "row_maximum" : "column_maximum";

/// The last circular buffer, by which the packer tells the unpacker how far it has come.
inline const Ring& tokens() { return self->core->rings.rbegin()->second; }

/// The matrix unit keeps 10 bits of a float32's mantissa.
inline std::array<float, 1024> unpack(uint32_t buffer, uint32_t index, bool for_matrix_unit) {
  const Ring& pages = ring(buffer);
  require(self->packed[{buffer, index}] <= tokens().popped,
          "a square is unpacked before it is sure to be packed");
  require(pages.pushed == 0 || pages.popped + index < pages.pushed,
          "a square is unpacked before it has arrived");
  const uint8_t* place = local(*self->core, page(buffer, pages.popped, index), pages.page_bytes);
  std::array<float, 1024> square{};
  for (int i = 0; i < 1024; ++i) {
    const auto bits = std::bit_cast<uint32_t>(read(pages, place, i));
    square[i] = std::bit_cast<float>(pages.exact && !for_matrix_unit ? bits : bits & 0xffffe000);
  }
  return square;
}

}  // namespace model

inline void compute_kernel_hw_startup(uint32_t, uint32_t, uint32_t) {}
inline void reconfig_data_format(uint32_t, uint32_t) {}
template <BroadcastType>
void llk_unpack_AB_init(uint32_t, uint32_t, Transpose) {}
inline void llk_math_reduce_uninit() {}
inline void pack_reconfig_l1_acc(uint32_t adds) { model::self->packer_adds = adds != 0; }
inline void pack_reconfig_data_format(uint32_t buffer) {
  model::count("begin_pack");
  model::self->packing = model::ring(buffer).page_bytes;
}
inline void tile_regs_acquire() { model::count("acquire"); }
inline void tile_regs_commit() { model::count("hand_over"); }
inline void tile_regs_release() {
  model::count("release");
  model::self->registers = {};
  model::self->written = {};
}

inline void copy_init(uint32_t buffer) { model::begin("copy", buffer, buffer); }
inline void copy_tile(uint32_t buffer, uint32_t index, uint32_t target) {
  model::call("copy", buffer, buffer);
  model::self->registers.at(target) = model::unpack(buffer, index, false);
}

inline void transpose_init(uint32_t buffer) { model::begin("transpose", buffer, buffer); }
inline void transpose_tile(uint32_t buffer, uint32_t index, uint32_t target) {
  model::call("transpose", buffer, buffer);
  const auto square = model::unpack(buffer, index, true);
  for (int i = 0; i < 1024; ++i) {
    model::self->registers.at(target)[model::in_faces(i / 32, i % 32)] =
        square[model::in_faces(i % 32, i / 32)];
  }
}

template <EltwiseBinaryType kType, BroadcastType kBroadcast, MathFidelity>
void llk_math_eltwise_binary_init(uint32_t a, uint32_t b, bool) {
  model::begin(model::name_of_pairs(kType, kBroadcast), a, b);
}

/// The squares that the unpacker has given to the matrix unit.
inline std::array<std::array<float, 1024>, 2> sources;

template <BroadcastType kBroadcast = BroadcastType::NONE>
void llk_unpack_AB(uint32_t a, uint32_t b, uint32_t i, uint32_t j) {
  const bool has_rows = kBroadcast == BroadcastType::NONE || kBroadcast == BroadcastType::COL;
  const bool has_columns = kBroadcast == BroadcastType::NONE || kBroadcast == BroadcastType::ROW;
  const auto second = model::unpack(b, j, true);
  sources[0] = model::unpack(a, i, true);
  for (int element = 0; element < 1024; ++element) {
    const int row = element / 32;
    const int column = element % 32;
    sources[1][model::in_faces(row, column)] =
        second[model::in_faces(has_rows ? row : 0, has_columns ? column : 0)];
  }
}

template <EltwiseBinaryType kType, BroadcastType kBroadcast, bool, MathFidelity,
          EltwiseBinaryReuseDestType>
void llk_math_eltwise_binary(uint32_t a, uint32_t b, uint32_t target, bool) {
  model::call(model::name_of_pairs(kType, kBroadcast), a, b);
  for (int i = 0; i < 1024; ++i) {
    const float x = sources[0][i];
    const float y = sources[1][i];
    model::self->registers.at(target)[i] = std::array{x + y, x - y, x * y}[static_cast<int>(kType)];
  }
}

template <PoolType, ReduceDim kAxis>
void reduce_init(uint32_t a, uint32_t ones, uint32_t) {
  model::begin(model::kMaximum<kAxis>, a, ones);
}

/// All but the first column, or row, is left undefined.
template <PoolType, ReduceDim kAxis>
void reduce_tile(uint32_t a, uint32_t ones, uint32_t i, uint32_t j, uint32_t target) {
  model::call(model::kMaximum<kAxis>, a, ones);
  llk_unpack_AB(a, ones, i, j);
  auto& result = model::self->registers.at(target);
  if (!std::exchange(model::self->written[target], true)) result.fill(NAN);
  for (int element = 0; element < 1024; ++element) {
    const bool across = kAxis == ReduceDim::REDUCE_ROW;
    float& most =
        result[across ? model::in_faces(element / 32, 0) : model::in_faces(0, element % 32)];
    most = std::fmax(most, sources[0][model::in_faces(element / 32, element % 32)] * sources[1][0]);
  }
}

inline void matmul_block_init(uint32_t a, uint32_t b, uint32_t transpose, uint32_t columns,
                              uint32_t rows, uint32_t pitch) {
  model::begin("product", a, b, pitch << 8 | rows << 4 | columns << 1 | transpose);
}

inline void matmul_block(uint32_t a, uint32_t b, uint32_t first_a, uint32_t first_b,
                         uint32_t target, uint32_t transpose, uint32_t columns, uint32_t rows,
                         uint32_t pitch) {
  using model::in_faces;
  model::call("product", a, b, pitch << 8 | rows << 4 | columns << 1 | transpose);
  for (uint32_t square = 0; square < rows * columns; ++square) {
    const auto left = model::unpack(a, first_a + square / columns * pitch, true);
    const auto right = model::unpack(b, first_b + square % columns, true);
    for (int i = 0; i < 1024; ++i) {
      float& sum = model::self->registers.at(target + square)[in_faces(i / 32, i % 32)];
      for (int k = 0; k < 32; ++k) {
        sum += left[in_faces(i / 32, k)] *
               right[transpose != 0 ? in_faces(i % 32, k) : in_faces(k, i % 32)];
      }
    }
  }
}

template <bool kAtIndex>
void pack_tile(uint32_t source, uint32_t buffer, uint32_t index) {
  const model::Ring& pages = model::ring(buffer);
  model::count("pack");
  model::require(model::self->packing == pages.page_bytes,
                 "the packer is set up for another format");
  model::self->packed[{buffer, index}] = model::tokens().pushed + 1;
  uint8_t* place =
      model::local(*model::self->core, model::page(buffer, pages.pushed, index), pages.page_bytes);
  for (int i = 0; i < 1024; ++i) {
    const float old = model::self->packer_adds ? model::read(pages, place, i) : 0;
    model::write(pages, place, i, old + model::self->registers.at(source)[i]);
  }
}
