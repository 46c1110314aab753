#pragma once

#include <array>
#include <cstdint>

namespace smalti {

/// A TensorMap with the values of one call.
struct TensorMapValue {
  static constexpr int kMaxRank = 5;

  void* data = nullptr;  ///< Null for an empty tensor, whose sizes are then all 0.
  std::array<uint64_t, kMaxRank> sizes{};
  std::array<uint64_t, kMaxRank> stride_bytes{};  ///< From the second axis on.
};

}  // namespace smalti
