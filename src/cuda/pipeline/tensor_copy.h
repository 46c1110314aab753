// Copies between a tensor and a shared tile by TMA.
#pragma once

#include <optional>
#include <string>

#include "cuda/kernel_state.h"

namespace smalti::cuda {

/// A copy as boxes of one tensor map.
struct TensorCopy {
  Region tensor;
  Region tile;
  TensorMap map;  ///< Without its handle.
  Shape box;      ///< For each long axis.
};

/// Nothing if TMA cannot move between the regions; `obstacle` then says why. A program that
/// demands TMA promises that the rows start on 16 bytes; the GPU and the emulator fault otherwise.
std::optional<TensorCopy> plan_tensor_copy(const Lowering& state, const Region& tensor,
                                           const Region& tile, const Analyzer& analyzer,
                                           std::string* obstacle = nullptr,
                                           bool is_demanded = false);

/// The instructions of the family ("load", "multicast", "store", "add") that one thread issues.
/// `operands` come between the map and the coordinates.
Block issue_tensor_copy(Lowering& state, const TensorCopy& copy, const std::string& family,
                        const std::vector<Expr>& operands, const SourceLocation& location);

}  // namespace smalti::cuda
