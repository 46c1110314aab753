// One block of a kernel as a mesh sees it: transfers and computation, in loops, with the axes of
// the grid on which each transfer depends. Where it depends on none, blocks share it.
#pragma once

#include <memory>

#include "mesh/compute/schedule.h"
#include "mesh/plan/staging.h"

namespace smalti::mesh {

/// A bit for each axis of the grid.
using AxisSet = uint32_t;

constexpr bool has_axis(AxisSet set, size_t axis) { return ((set >> axis) & 1U) != 0; }

/// The messages that move a square which starts at any row: two for each of its faces.
inline constexpr int kRunsOfRows = 8;

/// A tile that comes from DRAM or goes there, or a partial result on its way to another core.
struct Transfer {
  SourceLocation location;
  bool is_store = false;
  Buffer tile;
  Region region;  ///< Of the tensor. Not for a partial result.
  Expr peer;      ///< Of a partial result: the other core's place on the split axis.
  std::optional<AtomicOp> combine;
  Buffer mask;
  /// Its rows may start anywhere in a page, or a store may end at any row. A load then takes the
  /// pages that cover it into a `spare` tile first.
  bool by_rows = false;
  Buffer spare;
  Expr rows;                       ///< Of a store, if it writes only so many of the tile's.
  std::array<Expr, 2> later_rows;  ///< If it may also write a later run: its start and end.
  bool after_stores = false;       ///< A load that must wait for the block's earlier stores.
  AxisSet axes = 0;
  /// If a block makes the load a fixed number of times, so that all can be kept: that number, and
  /// which of them this is.
  int64_t trips = 0;
  Expr trip;
  int node = 0;

  int64_t tile_bytes = 0;  ///< In the scratchpad.
  int64_t pages = 0;
  int64_t page_bytes = 0;
  double inside = 1;  ///< The share of those pages that are inside the tensor, on average.
};

struct Node {
  enum class Kind : uint8_t {
    Loop,
    Branch,
    Loads,  ///< Their tiles last to the end of the body that holds this.
    Run,    ///< A body with no loads. A core runs it for each block of its bundle in turn.
    Task,   ///< Statements, the last of which fill the tiles of any `transfers`.
  };

  Kind kind = Kind::Run;
  int id = 0;
  Expr variable;
  Expr head;  ///< A Loop's extent, or a Branch's condition.
  /// A Loop whose extent only grows, or only shrinks, along the uneven axis. Blocks can share its
  /// loads if all of them make as many as the longest.
  bool can_level = false;
  std::vector<Node> body;
  std::vector<int> transfers;
  Block statement;
  Schedule schedule;
};

/// A tile that no transfer touches.
struct PrivateTile {
  int64_t bytes = 0;     ///< None if it never leaves the registers.
  bool carried = false;  ///< It outlives a Run, so each block of a bundle needs its own.
};

struct Dataflow {
  std::shared_ptr<const Setting> setting;
  Kernel kernel;
  std::vector<Axis> axes;
  int split = -1;         ///< The axis over which a reduction is split, if any. It has no waves.
  int uneven = -1;        ///< The axis on which loops and branches depend, if any.
  AxisSet unbundled = 0;  ///< Axes along which blocks cannot take their loads together.
  Node prologue{Node::Kind::Task};
  std::vector<Node> body;
  std::vector<Transfer> transfers;
  BufferMap<PrivateTile> tiles;
  BufferMap<Tiling> tilings;
  BufferMap<Format> formats;
  std::vector<Note> notes;
  /// How often a block runs each node, by the block's place on the uneven axis.
  std::vector<std::vector<double>> counts;
  std::optional<CompileError> obstacle;  ///< Why it cannot be emitted.

  double count(int node, int64_t place) const { return counts[node][uneven < 0 ? 0 : place]; }
};

void for_each_node(const std::vector<Node>& nodes, const std::function<void(const Node&)>& visitor);

/// With `one_axis`, the blocks are simply numbered, and share nothing.
Dataflow analyse(std::shared_ptr<const Setting> setting, StagedKernel staged,
                 bool one_axis = false);

/// The function of the Extern statements by which a split reduction sends and receives: they take
/// a tile and the peer.
inline constexpr const char* kSend = "mesh.send";
inline constexpr const char* kReceive = "mesh.receive";

/// Shares the trips of the kernel's main loop among `ways` cores, which become the last axis of
/// the grid, and merges their results in a tree. Nothing unless all that the loop carries are
/// sums, maxima or minima, or with `fast_math` a running softmax, and every core gets a trip.
std::optional<StagedKernel> split_reduction(StagedKernel staged, int64_t ways, bool fast_math);

}  // namespace smalti::mesh
