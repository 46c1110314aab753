// Which thread runs which iteration of a Parallel loop, and holds which element of a fragment.
// Layouts are guessed by probing an access's index, and then checked symbolically.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "cuda/kernel_state.h"

namespace smalti::cuda {

struct FragmentAccess {
  Buffer fragment;
  std::vector<Expr> index;
  bool writes = false;
};

/// A Parallel loop with constant extents, as layout inference sees it.
class LoopPlacement {
 public:
  LoopPlacement(const Parallel& loop, const Kernel& kernel, int threads, Analyzer& analyzer);

  const Shape& shape() const { return shape_; }
  int threads() const { return threads_; }
  const std::vector<FragmentAccess>& accesses() const { return accesses_; }
  bool touches_global() const { return touches_global_; }
  /// The tensor whose rows are not known to be aligned enough for wide accesses, if any.
  const Buffer& unaligned() const { return unaligned_; }
  /// Of the widest elements that it reads or writes along a tensor's rows.
  int global_bits() const { return global_bits_; }

  /// The layout that makes the loop's memory accesses wide and coalesced. Each thread has the whole
  /// of the `private_axes`, if the others have work for all threads.
  Layout coalesced(const std::set<int>& private_axes = {}) const;

  struct Guess {
    Layout layout;
    bool complete = false;  ///< The access alone fixes every axis of the loop.
  };
  /// A layout for the loop that follows the fragment's.
  std::optional<Guess> follow(const FragmentAccess& access, const Layout& fragment) const;
  /// A layout for the fragment that follows the loop's.
  std::optional<Layout> lead(const FragmentAccess& access, const Layout& loop,
                             Analyzer& analyzer) const;
  /// Whether each thread that runs an iteration holds the element, in a slot that is the same for
  /// all threads; and for a write, whether each thread that holds it runs the iteration.
  bool is_resident(const FragmentAccess& access, const Layout& loop, const Layout& fragment,
                   Analyzer& analyzer) const;

 private:
  /// Returns the access that decides it, if any.
  Expr find_contiguous_axis(const Block& body);
  /// Narrow accesses coalesce only across lanes, so a thread's run is no longer than the tensor's
  /// rows are aligned.
  void fit_runs_to(const Expr& access, const Block& body, Analyzer& analyzer);
  /// The digit of the fragment that a step of `stride` along a loop axis moves: replicated if none.
  std::optional<Digit> probe(const FragmentAccess& access, int axis, int64_t stride) const;

  /// Sets `ours[i]` to the loop's digit that moves the fragment's digit `theirs[i]`, where one
  /// does, and lists in `free` those that move none. The first `thread_digits` are the threads'.
  bool match_digits(const FragmentAccess& access, const Digits& theirs, ptrdiff_t thread_digits,
                    Digits& ours, Digits& free) const;

  std::vector<Expr> variables_;
  Shape shape_;
  int threads_;
  ExprSet opaque_;  ///< Variables other than the loop's that may differ between threads.
  std::vector<FragmentAccess> accesses_;
  int contiguous_axis_ = 0;
  int64_t vector_ = 1;
  int64_t shortest_run_ = 1;  ///< Threads stay idle rather than have less.
  bool touches_global_ = false;
  int global_bits_ = 0;
  Buffer unaligned_;
};

/// Gives each thread runs of up to `vector` along `axis`, and neighbouring runs to a warp.
Layout coalesced_layout(const Shape& shape, int threads, int axis, int64_t vector,
                        int64_t shortest_run = 1);
/// Spreads a matrix over a square grid of threads, for a product by scalar instructions.
Layout blocked_layout(int64_t rows, int64_t columns, int threads);
/// The whole tile in each thread.
Layout replicated_layout(const Shape& shape, int threads);
/// Knows the bounds of every serial loop's variable in the kernel.
Analyzer with_loop_bounds(const Lowering& state);

}  // namespace smalti::cuda
