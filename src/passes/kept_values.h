// What a kernel keeps in global memory from one of its launches to a later one.
#pragma once

#include "ir/function.h"
#include "passes/variance.h"

namespace smalti {

/// How the names of the workspaces end. Parts of them may never have been given a value.
inline constexpr const char* kKeptSuffix = "_kept";

bool is_grid_barrier(const Stmt& stmt);

/// Adds workspaces to the function, with a part for each block or thread of the kernel.
class Keeper {
 public:
  struct Kept {
    Stmt save;
    Stmt restore;
  };

  /// The statements that it makes stand at the barrier's line.
  Keeper(Function& function, const Kernel& kernel, Stmt barrier);

  /// Whether it only computes a value or sets a tile, from what cannot have changed.
  bool can_repeat(const Stmt& stmt) const;
  Kept keep(const Expr& variable);
  Kept keep(const Buffer& tile);

 private:
  Region storage(const std::string& name, DataType type, const Shape& shape, bool per_thread);
  Stmt saving(const Stmt& stmt, bool per_thread) const;

  Function& function_;
  const Kernel& kernel_;
  Stmt barrier_;
  Variance variance_;
  BufferSet written_;
};

}  // namespace smalti
