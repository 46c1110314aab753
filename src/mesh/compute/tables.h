// Tables: small tensors of integers that no kernel changes, such as page tables and the offsets of
// experts. Every core has a copy, so that its reader, compute kernel and writer can each follow an
// index that is read from one.
//
// Such a read is a function of its index alone. So it is written as a lookup, an expression that
// reads no memory, and the analyses of indices take it for one more term.
#pragma once

#include "ir/buffer.h"

namespace smalti::mesh {

struct Table {
  Buffer tensor;
  Shape shape;
  Buffer words;          ///< A core's copy: dense, of one axis, and int32.
  Expr symbol;           ///< Stands for it in lookups.
  bool guessed = false;  ///< The user gave no example.
  std::vector<int32_t> example;
};

class Tables : public std::vector<Table> {
 public:
  /// The element of a table, or 0 outside it.
  static Expr lookup(const Table& table, const std::vector<Expr>& indices);
  /// The number of the table that `expr` is a lookup of, or -1. Its second argument is the index.
  int looked_up(const Expr& expr) const;
  bool used_by(const Expr& expr) const;
  /// With each lookup as a Load of the table's words.
  Expr as_loads(const Expr& expr) const;
  int64_t bytes() const;
};

}  // namespace smalti::mesh
