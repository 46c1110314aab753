// What a function asks of a machine, counted from its tile IR. The counts are the same for every
// machine and every number of stages; the models turn them into time.
#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "cost/freedom.h"
#include "ir/function.h"

namespace smalti::cost {

/// The values of dynamic sizes and integer scalars, by name.
using Sizes = std::map<std::string, int64_t, std::less<>>;

/// `sizes` must have each variable of the expression.
int64_t value_at(const Expr& expr, const Sizes& sizes);

// Each `count` below is how often an average block does the thing.

struct Product {
  Gemm gemm;
  double count = 0;
  size_t index = 0;  ///< Among the kernel's, in the order of the text.
};

/// How elements travel between a tensor and a block.
enum class Route : uint8_t {
  Box,     ///< A copy of a box into a shared tile, which a copy engine can do.
  Gather,  ///< Into a shared tile unchanged, from computed places.
  Direct,  ///< Through registers.
};

struct Transfer {
  Buffer tensor;
  double tensor_bytes = 0;
  double bytes = 0;      ///< Distinct ones, each time.
  double run_bytes = 0;  ///< How many of them lie together.
  double points = 0;     ///< The accesses that move them.
  double count = 0;
  double fresh_share = 1;  ///< Of the times, those that go to a place that the last did not.
  double edge_share = 0;   ///< Of the times, those that reach past the tensor's end.
  int64_t rows = 1;        ///< Of a box.
  double short_share = 0;  ///< Of a box, what lies past a tensor that is smaller than it.
  /// Of the last box along x and along y, what lies past the tensor's end.
  std::array<double, 2> overhang{};
  int64_t pitch_bytes = 0;  ///< From a row of the tensor to the next.
  /// Along each axis of the grid, how many neighbouring blocks go to the same place.
  std::array<int64_t, 3> sharers{1, 1, 1};
  Route route = Route::Direct;
  Buffer tile;  ///< Where a Box or a Gather goes.
  bool writes = false;
  bool atomic = false;
  bool is_cached = false;  ///< It stays in L2 between the kernels of a call.
};

/// A loop over elements: a parallel loop, a copy, a fill, or per-thread code.
struct Sweep {
  double points = 0;
  double row = 1;  ///< The extent of the innermost axis.
  double count = 0;
  // For each point:
  double arithmetic = 0;
  double conversions = 0;
  double widenings = 0;  ///< Of up to 8 bits into registers of up to 16, which a GPU does by words.
  double packed = 0;     ///< Of the arithmetic and the conversions, those on such values.
  double functions = 0;  ///< Exponentials, divisions and the like.
  double divisions = 0;  ///< Of indices.
  double masks = 0;      ///< Comparisons of indices.
  double accesses = 0;
  double scattered = 0;  ///< Accesses that are not contiguous along the row.
  double shared_bytes = 0;
  double fragment_bytes = 0;
  double serial_loads = 0;   ///< Trips of rolled loops that wait for a tensor.
  Buffer fragment;           ///< The one that it writes, if any.
  bool per_thread = false;   ///< There is a point for each thread.
  bool only_loads = false;   ///< It is a Box or a Gather, and nothing else.
  bool only_stores = false;  ///< It moves a tile to a tensor, and nothing else.
};

/// A reduction or a scan of `lines` lines.
struct Fold {
  double lines = 0;
  double length = 0;
  double count = 0;
  bool along_rows = true;
  bool of_product = false;  ///< Its source has the layout of a product's result.
};

/// The statements directly in one serial loop, or those outside all.
struct Section {
  double entries = 1;
  double trips = 1;  ///< In all entries together.
  int stages = 0;
  double barriers = 0;
  int first = 0;  ///< Its positions in the kernel's text.
  int last = 0;
  std::vector<Product> products;
  std::vector<Transfer> transfers;
  std::vector<Sweep> sweeps;
  std::vector<Fold> folds;
};

/// Whether the loop's stages let the transfer run ahead.
inline bool is_staged(const Transfer& transfer, const Section& section) {
  return section.stages > 1 && transfer.route != Route::Direct && transfer.pitch_bytes % 4 == 0;
}

struct Tile {
  Buffer buffer;
  double bytes = 0;
  int first = 0;  ///< The positions in the kernel's text between which it is live.
  int last = 0;
  bool is_detour = false;  ///< A shared tile that only carries a fragment to a tensor.
};

struct KernelWork {
  std::array<int64_t, 3> grid{1, 1, 1};
  std::array<int64_t, 3> grid_divisor{1, 1, 1};  ///< Whatever the dynamic sizes are.
  int threads = 1;
  BlockOrder order;  ///< The program's own.
  Plan pins;
  Freedom freedom;
  double longest = 1;             ///< The longest block's trips over the average block's.
  bool names_threads = false;     ///< It reads a thread's index, or schedules threads itself.
  bool schedules_itself = false;  ///< It has ranges of threads, instructions or external code.
  /// Some count depends on data or on a size that was not given, and is a guess.
  bool is_guess = false;
  std::vector<Section> sections;  ///< The first holds what is outside every loop.
  size_t sum_section = 0;         ///< That of the freedom's loop, or 0.
  std::vector<Tile> tiles;

  double blocks() const {
    return static_cast<double>(grid[0]) * static_cast<double>(grid[1] * grid[2]);
  }
};

struct Workload {
  std::vector<KernelWork> kernels;
  bool is_guess = false;  ///< As that of a kernel.
};

/// Nothing for a kernel that is not launched at these sizes.
std::optional<KernelWork> work_of(const Function& function, const Kernel& kernel,
                                  const Freedom& freedom, const Sizes& sizes);
Workload workload_of(const Function& function, const Sizes& sizes = {});

}  // namespace smalti::cost
