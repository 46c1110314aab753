// The plan: how a kernel is scheduled. It may reorder a sum, and changes a result in no other way.
//
// A program's own plan has only the fields that its author pins. The planner fills in the rest, and
// the passes carry it out. A pinned field that they cannot honour is an error.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "ir/buffer.h"

namespace smalti {

/// The order in which a GPU's blocks start.
struct BlockOrder {
  enum class Kind : uint8_t {
    Grid,          ///< As the hardware takes them.
    Rows,          ///< In panels of `panel` rows (values of y), as by T.use_swizzle.
    Columns,       ///< In panels of `panel` columns.
    Compact,       ///< As Rows, but a grid that is narrower than a wave goes row by row.
    LongestFirst,  ///< Where blocks differ in their work, as in causal attention.
  };
  Kind kind = Kind::Grid;
  int panel = 0;

  friend bool operator==(const BlockOrder&, const BlockOrder&) = default;
};

struct Plan {
  /// So many blocks share the terms of each sum (split-K), and a second kernel merges them.
  std::optional<int> split;
  /// If above 0, only so many last rows of a GPU's grid are split (or columns, if there are more of
  /// those), in a kernel of their own. As stream-K does, this spreads a short last wave.
  std::optional<int> tail;
  /// On a GPU, the blocks of a split sum form a cluster, whose first adds the parts in place of a
  /// second kernel.
  std::optional<bool> cluster_merge;
  /// What computes each T.gemm, in the order of the text. An empty name leaves that one open.
  std::vector<std::string> cover;

  // ---- Of a GPU.

  std::optional<int> threads;  ///< Without a producer's.
  std::optional<int> stages;   ///< Of the loops that load tiles.
  /// A warpgroup of its own loads tiles by TMA (warp specialisation).
  std::optional<bool> producer;
  /// One wave of blocks loops over the grid.
  std::optional<bool> persistent;
  /// How many neighbours along x and y share their loads (TMA multicast).
  std::optional<std::array<int, 2>> cluster;
  std::optional<BlockOrder> order;
  /// Tensors whose rows do not start on 16 bytes are first copied to ones whose rows do.
  std::optional<bool> realign;
  /// A last tile that would reach past its tensors moves back over its neighbour.
  std::optional<bool> shift;
  /// A loop's last product runs behind the next iteration's other work.
  std::optional<bool> overlap;
  /// The kernel sets itself up while the stream's previous one ends (programmatic dependent
  /// launch).
  std::optional<bool> early_launch;

  // ---- Of a CPU, for each T.gemm.

  std::vector<std::string> packing;  ///< Those of the letters a, b and c that go through a copy.
  std::vector<Shape> blocking;       ///< The rows and columns of sums that stay in registers.

  /// This plan, with the fields that `pins` has in place of its own.
  Plan with(const Plan& pins) const;

  friend bool operator==(const Plan&, const Plan&) = default;
};

/// The fields that are set, as the entries of a Python dict: `"split": 4, "cluster": (2, 1)`.
std::string to_string(const Plan& plan);
/// "grid", "rows", "columns", "compact" and "longest_first", in the order of the kinds.
const std::array<std::string, 5>& order_names();

}  // namespace smalti
