// The access analysis: what a statement reads and writes. Barriers, pipelining, liveness and
// traffic estimates all come from it. An unknown access loses optimisation, never correctness.
#pragma once

#include <vector>

#include "arith/analyzer.h"
#include "ir/function.h"

namespace smalti {

/// One mention of a buffer in a statement.
struct Mention {
  Expr element;                    ///< A Load, or the Address of what the statement itself acts on.
  const Shape* extents = nullptr;  ///< Null for one element.
  bool reads = false;
  bool writes = false;
  bool atomic = false;
  bool anywhere = false;  ///< A pointer that may reach the whole buffer.
  AtomicOp operation = AtomicOp::Add;
};

/// The statement's own mentions, reads first.
void for_each_mention(const Stmt& stmt, const std::function<void(const Mention&)>& on);

/// Which storage is touched, without asking where. An atomic both reads and writes.
struct Effects {
  BufferSet reads;
  BufferSet writes;

  bool touches(const Buffer& buffer) const;
  bool touches(Scope scope) const;
  /// Whether one writes what the other touches.
  bool conflicts_with(const Effects& other) const;
};

Effects effects_of(const Stmt& stmt);
Effects effects_of(const Block& block);
/// Without those of the statements inside it.
Effects own_effects(const Stmt& stmt);
/// The tensors that may change while the kernel runs, counting those that may alias them.
BufferSet written_tensors(const Function& function, const Kernel& kernel);

enum class Precision : uint8_t {
  Exact,         ///< Every element of the box is touched, if the predicate holds.
  Conservative,  ///< No element outside the box is touched.
  Unknown,       ///< On some axis, the box is simply the whole buffer.
};

/// A box, in terms of the variables that are defined outside the statement.
struct Access {
  Buffer buffer;
  bool reads = false;
  bool writes = false;
  bool atomic = false;
  std::vector<Expr> base;
  std::vector<Expr> extents;
  Expr predicate;  ///< Nothing is touched unless this holds.
  Precision precision = Precision::Exact;
  SourceLocation location;
  AtomicOp operation = AtomicOp::Add;  ///< Of an atomic. Only those of one kind commute.

  /// Whether every element of the storage is always touched.
  bool covers_buffer() const;
};

/// The accesses of a statement and its bodies, in program order. `analyzer` knows what holds at the
/// statement. The boxes cover every value of the `spanned` variables: pass those that vary by
/// thread to get what the whole block touches.
std::vector<Access> accesses_of(const Stmt& stmt, Analyzer& analyzer, const ExprSet& spanned = {});

bool may_overlap(const Access& a, const Access& b, const Analyzer& analyzer);
/// Whether the boxes of any two different iterations of a loop are disjoint. `inner` holds the
/// other variables that change from one iteration to the next.
bool iterations_are_disjoint(const Access& a, const Access& b, const Expr& counter,
                             const ExprSet& inner, const Analyzer& analyzer);

/// Every variable that the block defines, at any depth.
ExprSet variables_defined_in(const Block& block);

}  // namespace smalti
