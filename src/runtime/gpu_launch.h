// Works out one launch of a lowered GPU kernel from a call's arguments, and checks them against the
// hardware's rules. The CUDA runtime and the emulator share it, so both refuse the same calls.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "runtime/executable.h"
#include "runtime/tensor_map_value.h"

namespace smalti {

inline constexpr std::array<int64_t, 3> kGridLimits{(int64_t{1} << 31) - 1, 65535, 65535};

/// The function and the kernel must outlive it.
class GpuLaunch {
 public:
  using Grid = std::array<uint32_t, 3>;

  GpuLaunch(const Function& function, const Kernel& kernel);

  /// Nothing if the kernel is to be skipped. A grid past CUDA's limits, or a tensor that is not
  /// aligned as the kernel needs, is an ArgumentError.
  std::optional<Grid> grid(const Call& call, int processors) const;
  /// An ArgumentError if TMA cannot address the tensor.
  TensorMapValue tensor_map(size_t index, const Call& call) const;
  /// The value of an expression of Function::scalars() and Launch::processors.
  Scalar value(const Expr& expr, const Call& call, int processors = 0) const;

  /// The place in Call::tensors of a tensor, or of the tensor under a view.
  size_t tensor_index(const Buffer& tensor) const;
  /// The place of a variable in Call::scalars; nothing for Launch::processors.
  std::optional<size_t> scalar_index(const Expr& variable) const;
  /// Whether the above need more of the tensors' addresses than their offsets from 16 bytes.
  bool depends_on_addresses() const { return depends_on_addresses_; }

 private:
  const Kernel& kernel_;
  std::vector<Buffer> tensors_;
  std::vector<Expr> scalars_;
  bool depends_on_addresses_ = false;
};

}  // namespace smalti
