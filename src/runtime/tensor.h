// A caller's tensor, as the runtime sees it.
#pragma once

#include <array>
#include <span>
#include <string>

#include "ir/limits.h"
#include "ir/type.h"

namespace smalti {

enum class DeviceKind : uint8_t { Cpu, Cuda };

struct Device {
  DeviceKind kind = DeviceKind::Cpu;
  int ordinal = 0;

  /// "cpu" or "cuda:0".
  std::string name() const;
  friend bool operator==(const Device&, const Device&) = default;
};

struct TensorView {
  void* data = nullptr;
  DataType type;
  Device device;
  bool read_only = false;
  int rank = 0;
  std::array<int64_t, kMaxRank> shape;
  std::array<int64_t, kMaxRank> strides;  ///< In elements.

  bool is_empty() const;
};

/// Whether both are the same elements in the same order.
bool is_same_view(const TensorView& a, const TensorView& b);
/// Whether the two share a byte. Interleaved views, such as two halves of each row, do not; a case
/// too hard to decide quickly counts as sharing.
bool overlap(const TensorView& a, const TensorView& b);
/// Whether two indices of the tensor may name one element, as in a broadcast view.
bool overlaps_itself(const TensorView& tensor);

}  // namespace smalti
