// A kernel in the form that a mesh needs: tensors are touched only by whole-tile transfers, under
// control that every part of a core can work out alone.
//
//   parallel i: B[b * 64 + i] = A[b * 64 + i] * 2   ->   copy(A[b * 64], a)
//                                                        parallel i: t[i] = a[i] * 2
//                                                        copy(t, B[b * 64])
//
// The boxes come from the access analysis. Each transfer has a tile of its own, which nothing else
// writes (a load's) or reads (a store's).
#pragma once

#include "mesh/compute/setting.h"

namespace smalti::mesh {

/// An axis of the grid, of at least two blocks.
struct Axis {
  Expr variable;
  int64_t extent = 1;
};

struct StagedKernel {
  Kernel kernel;  ///< Its body uses `axes`, not its own grid.
  std::vector<Axis> axes;
  /// For the tile of a store that leaves some elements alone: a bool tile of those that it writes.
  BufferMap<Buffer> masks;
  BufferSet written;  ///< The tensors that may change.
};

/// The function of an Extern statement, whose first argument tells how many rows the next store
/// writes. If a sum in the limit may wrap, two more give the start and the end of a later run.
inline constexpr const char* kRowLimit = "mesh.rows";

/// Adds the tables that the kernel reads to the setting. An access that is not affine in the
/// counters and in such reads is a CompileError at its line. Nothing if the kernel is skipped or
/// has no blocks.
std::optional<StagedKernel> stage_kernel(Setting& setting, const Kernel& kernel);

/// Writes out the variables that read no memory, so that indices are in terms of blocks and loops.
/// An integer that the whole block reads from a table counts as such.
Block inline_indices(const Block& block, Setting& setting, const Kernel& kernel);

/// Runs a mask only in the trips in which it hides something, if that depends on no other axes than
/// those listed.
///
///   parallel i, j: s[i, j] = 64 * n + j <= i ? s[i, j] : 0   ->   if 64 * n + 63 > 0: the same
void skip_idle_masks(StagedKernel& staged, const std::vector<size_t>& axes, const Setting& setting);

/// The Copy, if the statement is one from a tensor or to a tensor.
const Copy* as_load(const Stmt& stmt);
const Copy* as_store(const Stmt& stmt);
/// Simplifies the body with the ranges of the axes.
void simplify_body(StagedKernel& staged);

/// Finds the axes that the kernel's indices really have, where it takes a block's number apart.
///
///   b < 12: A[b // 4], B[b % 4]   ->   i < 3, j < 4: A[i], B[j]
void unfold_axes(StagedKernel& staged);
/// Makes one axis of those listed; the first varies fastest.
void fuse_axes(StagedKernel& staged, const std::vector<size_t>& axes);

}  // namespace smalti::mesh
