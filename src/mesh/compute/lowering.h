// Turns a kernel's statements into operations on squares, and knows how its tiles lie in them.
#pragma once

#include <optional>

#include "arith/analyzer.h"
#include "mesh/compute/setting.h"
#include "mesh/compute/square_op.h"

namespace smalti::mesh {

class SquareLowering {
 public:
  /// `loaded` and `stored` give the format of each tile that comes from DRAM or goes there.
  SquareLowering(const Setting& setting, const Kernel& kernel, BufferMap<Format> loaded,
                 BufferMap<Format> stored);

  std::vector<SquareOp> lower(const Stmt& stmt, const Analyzer& analyzer);
  Tiling tiling(const Buffer& tile) const;
  Format format(const Buffer& tile) const;
  bool is_loaded(const Buffer& tile) const { return loaded_.contains(tile); }
  bool is_stored(const Buffer& tile) const { return stored_.contains(tile) || sent.contains(tile); }
  /// Whether it is an operation's, and not the program's.
  bool is_temporary(const Buffer& tile) const { return temporaries_.contains(tile); }
  /// Whether a loop takes it from one trip to the next, so that its errors would add up.
  bool is_accumulated(const Buffer& tile) const { return accumulated_.contains(tile); }
  Operand temporary(Form form, int64_t rows, int64_t columns, DataType type,
                    const SourceLocation& location);
  /// A square of one number, which the kernel fills as it starts.
  Operand constant(DataType type, double number, const SourceLocation& location);
  /// Notes something that can be planned and simulated, but not emitted. The first is kept.
  void obstacle(const SourceLocation& location, std::string cause, std::string way_out);

  const Setting& setting;
  BufferMap<Format> formats;  ///< Where a tile's type does not tell.
  BufferSet sent;             ///< To other cores.
  bool compares_floats = false;
  std::vector<SquareOp> prologue;
  std::vector<Note> notes;
  std::optional<CompileError> first_obstacle;

 private:
  friend class StatementLowering;

  void orient_vectors(const Block& body);

  Expr thread_;
  int threads_;
  BufferMap<Format> loaded_;
  BufferMap<Format> stored_;
  BufferSet temporaries_;
  BufferSet accumulated_;
  BufferMap<Form> vectors_;
};

}  // namespace smalti::mesh
