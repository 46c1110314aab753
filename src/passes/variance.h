// Which values are the same in every thread of a block, and which vary by thread.
#pragma once

#include "ir/function.h"

namespace smalti {

/// A value varies if it depends on the thread index, on a Parallel loop's variables, on the result
/// of an atomic, warp exchange or external call, or on a Local buffer that is given such a value or
/// is written under such a condition. A load from any other memory at a uniform index is uniform.
class Variance {
 public:
  /// Whatever is loaded from the `opaque` buffers counts as varying too.
  explicit Variance(const Kernel& kernel, BufferSet opaque = {});

  bool varies(const Expr& expr) const;
  /// Whether threads may hold different contents in a Local buffer.
  bool varies(const Buffer& local) const { return locals_.contains(storage_of(local)); }
  /// Whether threads may take different ways through an If, For or While.
  bool diverges(const Stmt& stmt) const;
  const ExprSet& variables() const { return variables_; }

 private:
  void scan(const Block& block, bool divergent, ThreadRange range);
  void scan_locals(const Stmt& stmt, bool varying, ThreadRange range);
  bool leaves_divergently(const Block& block, bool divergent) const;

  ExprSet variables_;
  BufferSet locals_;
  BufferMap<std::vector<ThreadRange>> writers_;  ///< The ranges of threads that write each Local.
};

}  // namespace smalti
