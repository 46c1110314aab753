#pragma once

#include <algorithm>

#include "ir/walk.h"
#include "passes/access.h"

namespace smalti::cuda {

/// What a statement changes, and so which loads can be made before it.
class Changes {
 public:
  Changes(const Stmt& stmt, const BufferSet& written_tensors)
      : tensors_(written_tensors),
        written_(effects_of(stmt).writes),
        defined_(variables_defined_in({stmt})) {}

  /// The `counters` may differ.
  bool spare(const Expr& expr, const ExprMap<int64_t>& counters = {}) const {
    return !contains(expr, [&](const Expr& node) {
      if (!node->buffer) return defined_.contains(node) && !counters.contains(node);
      const Buffer& storage = storage_of(node->buffer);
      // A tile may be read only where the program reads it.
      if (storage->scope == Scope::Global) return tensors_.contains(storage);
      return !held.contains(storage) &&
             (written_.contains(storage) || storage->scope != Scope::Local ||
              !std::ranges::all_of(node->args, [](const Expr& i) { return i.is_int(0); }));
    });
  }
  bool allow(const Expr& node, const ExprMap<int64_t>& counters = {}) const {
    return node.op() == Op::Load && node->buffer->scope == Scope::Global && spare(node, counters);
  }

  BufferSet held;  ///< Filled before the statement.

 private:
  const BufferSet& tensors_;
  BufferSet written_;
  ExprSet defined_;
};

}  // namespace smalti::cuda
