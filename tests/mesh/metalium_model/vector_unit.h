// The vector unit's instructions: 32 lanes, in four rows of eight. An instruction that uses a
// result too early is a fault, as the unit does not wait for it.
#pragma once

#include <bit>
#include <cmath>

#include "machine.h"

namespace model {

using Vector = std::array<uint32_t, 32>;

inline float as_float(uint32_t bits) {
  return std::bit_cast<float>((bits & 0x7f800000) == 0 ? bits & 0x80000000 : bits);
}
inline uint32_t as_bits(float value) { return std::bit_cast<uint32_t>(value); }

/// No thread yields inside a routine, so all cores can share one.
inline struct VectorUnit {
  std::array<Vector, 16> registers{};
  uint32_t enabled = ~0U;
  int first_row = 0;
  int rows = 0;  ///< Since then.
  std::array<int, 4> advances{};
  int pending = -1;

  uint32_t read(int source, int lane) const {
    require(source != pending, "a result of the vector unit is read a cycle early");
    if (source == 9 || source == 10) return as_bits(source - 9);
    return source == 15 ? 2 * lane : registers[source][lane];
  }

  template <typename Lane>
  void write(int target, const Lane& value, bool takes_two_cycles = false) {
    require(target < 8, "a constant register is written");
    Vector result = registers[target];
    for (int lane = 0; lane < 32; ++lane) {
      if ((enabled >> lane & 1) != 0) result[lane] = value(lane);
    }
    registers[target] = result;
    pending = takes_two_cycles ? target : -1;
  }

  /// Four of the rows of 16 elements, and their even or their odd columns.
  float& element(int offset, int lane) const {
    const int row = first_row + rows + offset;
    return self->registers.at(row / 64)[row % 64 / 4 * 64 + 2 * lane + row / 2 % 2];
  }

  void store(int source, int mode, int offset) {
    require(source < 8, "a constant register is stored");
    for (int lane = 0; lane < 32; ++lane) element(offset, lane) = as_float(read(source, lane));
    rows += advances[mode];
    pending = -1;
  }

  void swap(int c, int d, bool greater) {
    const auto order = [](uint32_t bits) { return bits >> 31 != 0 ? ~bits : bits | 0x80000000; };
    for (int lane = 0; lane < 32; ++lane) {
      const uint32_t other = read(c, lane);
      const uint32_t own = read(d, lane);
      if ((order(other) > order(own)) != greater) continue;
      registers[d][lane] = other;
      if (c < 8) registers[c][lane] = own;
    }
    pending = -1;
  }

  void test(int c, int mode) {
    for (int lane = 0; lane < 32; ++lane) {
      const uint32_t bits = read(c, lane);
      if (((mode & 2) != 0 ? bits != 0 : bits >> 31 != 0) == (mode >= 4)) enabled &= ~(1U << lane);
    }
    pending = -1;
  }

  void transpose() {
    require(pending < 0, "a result of the vector unit is transposed a cycle early");
    const auto old = registers;
    for (int each = 0; each < 8; ++each)
      write(each, [&](int lane) { return old[each / 4 * 4 + lane / 8][each % 4 * 8 + lane % 8]; });
  }

  void configure(int target) {
    if (target == 11) registers[11].fill(as_bits(-1));
    if (target > 11 && target < 15) registers[target].fill(read(0, 0));
    pending = target == 11 || target == 15 ? -1 : target;
  }
} unit;

/// Rounds the magnitude, and saturates.
inline uint32_t to_uint16(float value) {
  return std::fabs(value) < 65535 ? std::lround(std::fabs(value)) : 65535;
}

}  // namespace model

#define LANE(source) model::unit.read(source, lane)
#define REAL(source) model::as_float(LANE(source))
#define EACH(d, value) \
  model::unit.write(d, [&]([[maybe_unused]] int lane) -> uint32_t { return value; })

// clang-format off
#define TTI_SFPLOAD(d, format, mode, offset) EACH(d, model::as_bits(model::unit.element(offset, lane)))
#define TTI_SFPSTORE(c, format, mode, offset) model::unit.store(c, mode, offset)
#define TTI_SFPLOADI(d, mode, half) EACH(d, mode == 0 ? uint32_t(half) << 16 : mode == 2 ? (half) : (LANE(d) & 0xffff0000) | (half))
#define TT_SFPLOADI TTI_SFPLOADI
#define TTI_SFPCONFIG(i, d, mode) model::unit.configure(d)
#define TTI_SFPMOV(i, c, d, negate) EACH(d, LANE(c) ^ uint32_t{negate} << 31)
#define TTI_SFPMAD(a, b, c, d, mode) model::unit.write(d, [](int lane) { return model::as_bits(std::fma(REAL(a), REAL(b), REAL(c))); }, true)
#define TTI_SFPSWAP(i, c, d, mode) model::unit.swap(c, d, mode == 9)
#define TTI_SFPABS(i, c, d, mode) EACH(d, LANE(c) & 0x7fffffff)
#define TTI_SFPAND(i, c, d, mode) EACH(d, LANE(c) & LANE(d))
#define TTI_SFPXOR(i, c, d, mode) EACH(d, LANE(c) ^ LANE(d))
#define TTI_SFPIADD(i, c, d, mode) EACH(d, LANE(c) + (mode == 5 ? ((i) ^ 2048) - 2048 : mode == 6 ? -LANE(d) : LANE(d)))
#define TTI_SFPSHFT(i, c, d, mode) EACH(d, (i) < 2048 ? LANE(d) << (i) % 32 : LANE(d) >> (4096 - (i)) % 32)
#define TTI_SFPEXEXP(i, c, d, mode) EACH(d, LANE(c) >> 23 & 255)
#define TTI_SFPSETEXP(i, c, d, mode) EACH(d, (LANE(c) & 0x807fffff) | i << 23)
#define TTI_SFPSETMAN(i, c, d, mode) EACH(d, LANE(c) & 0xff800000)
#define TTI_SFPCAST(c, d, mode) EACH(d, (LANE(c) & 0x80000000) | model::as_bits(LANE(c) & 0x7fffffff))
#define TTI_SFP_STOCH_RND(rounding, i, b, c, d, mode) EACH(d, model::to_uint16(REAL(c)))
#define TTI_SFPSETCC(i, c, d, mode) model::unit.test(c, mode)
#define TTI_SFPENCC(i, c, d, mode) (model::unit.enabled = ~0U)
#define TTI_SFPSHFT2(i, c, d, mode) EACH(d, model::unit.read(c, lane / 8 * 8 + (lane + 7) % 8))
#define TTI_SFPTRANSP(i, c, d, mode) model::unit.transpose()
#define TTI_SFPNOP (model::unit.pending = -1)
#define TT_SETC16(field, row) (model::unit.first_row = (row))
#define TTI_SETRWC(...) (model::unit.rows = 0)
#define TTI_STALLWAIT(...) model::count("run")
// clang-format on

enum { ADDR_MOD_0, ADDR_MOD_2 = 2 };

struct addr_mod_t {
  struct {
    int16_t incr = 0;
  } dest;

  void set(int mode) const { model::unit.advances[mode] = dest.incr; }
};

inline uint32_t get_dest_buffer_base() { return 0; }
