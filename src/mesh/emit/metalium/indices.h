// Index arithmetic, as Smalti defines it. TT-Metalium's headers come before this one.
#pragma once

#include <cstdint>

namespace smalti {

template <typename T>
constexpr T floor_div(T a, T b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

template <typename T>
constexpr T floor_mod(T a, T b) {
  return a - floor_div(a, b) * b;
}

template <typename T>
constexpr T least(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
constexpr T greatest(T a, T b) {
  return a < b ? b : a;
}

/// A position in 32 bits, with room to add the side of a tile.
constexpr int32_t saturated(int64_t position) {
  return static_cast<int32_t>(least<int64_t>(greatest<int64_t>(position, -(1 << 30)), 1 << 30));
}

/// A table's words, which the host has put in the scratchpad.
inline const volatile int32_t* table_at(uint32_t address) {
  return reinterpret_cast<const volatile int32_t*>(static_cast<uintptr_t>(MEM_L1_BASE) + address);
}

}  // namespace smalti
