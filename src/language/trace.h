// The function that a thread is recording, and how the language's functions add to it.
#pragma once

#include <unordered_map>

#include "ir/builder.h"
#include "language/boundary.h"

namespace smalti::v1::language::detail {

struct Trace {
  Builder builder;
  bool keeps_line = false;  ///< Every statement has the line that the builder was at.
  std::vector<int> outputs;
  int parameters = 0;
  int depth = 0;           ///< Of the blocks that are open.
  int parallel_depth = 0;  ///< That of the outermost parallel loop, if one is open.
  /// The epoch of the last store to each buffer, by the id of its storage.
  std::unordered_map<uint64_t, int64_t> stored;
  /// That of the last loop or barrier, past which any buffer may have changed.
  int64_t fenced = 0;
};

/// Null outside `prim_func`.
Trace* open_trace();
SourceLocation located(Line line);
/// The open trace, with its builder at the line.
Trace& trace_at(Line line);
void check_depth(int expected);

/// Values that were read before these are stale.
void note_store(const smalti::Buffer& buffer);
void note_fence();

Value wrap(Expr expr, Line line = {});
std::vector<Value> wrap_all(const Indices& exprs);
/// Refuses a stale value. With `wide`, a C++ float stays a float64.
Expr unwrap(const Value& value, bool wide = false);
Indices unwrap_all(const Extents& operands);
/// The element as a place: only what its indices read must be fresh.
Expr place_of(const Element& element);

/// Runs `work`, whose errors get the line.
template <typename Work>
decltype(auto) at_line(Line line, const Work& work) {
  try {
    return work();
  } catch (...) {
    rethrow_in_public(located(line));
  }
}

/// Gives `work` the builder, at the line.
template <typename Work>
decltype(auto) record(Line line, const Work& work) {
  Trace& trace = trace_at(line);
  return at_line(line, [&] { return work(trace.builder); });
}

}  // namespace smalti::v1::language::detail
