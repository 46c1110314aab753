// Which thread makes an access, for the barriers.
#pragma once

#include <memory>

#include "cuda/kernel_state.h"
#include "cuda/pipeline/owners.h"
#include "passes/variance.h"

namespace smalti::cuda {

/// An access of one element at a time, by a thread that the IR names.
struct Claim {
  Expr element;
  ThreadRange range;
  std::optional<Stmt> loop;  ///< The Parallel statement around it.
  bool is_solved = false;
  std::optional<std::vector<IndexDigit>> owner;
};

class Claims {
 public:
  Claims(const Lowering& state, const Variance& variance);

  /// One for each access of the statement, in the order of `accesses_of`; null where the thread
  /// is not known.
  std::vector<std::shared_ptr<Claim>> of(const Stmt& stmt, ThreadRange range) const;
  /// Whether the two can meet in an element only if one thread makes both.
  bool are_private(Claim& a, Claim& b);

 private:
  void gather(const Stmt& stmt, const Claim& around,
              std::vector<std::shared_ptr<Claim>>& claims) const;
  void fix_variables(const Block& block, const Variance& variance);
  void solve(Claim& claim);

  const Lowering& state_;
  Analyzer analyzer_;
  ExprSet fixed_;  ///< The variables that have one value in the whole life of a block.
};

}  // namespace smalti::cuda
