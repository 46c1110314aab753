// A function: its parameters, and the kernels that it launches in order.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "ir/plan.h"
#include "ir/stmt.h"

namespace smalti {

/// A TMA descriptor, as the arguments of cuTensorMapEncodeTiled: the innermost axis comes first.
/// Loads outside the tensor give zero.
struct TensorMap {
  Buffer handle;  ///< Of Scope::Parameter; instructions name the map by its Address.
  Buffer tensor;
  std::vector<Expr> sizes;
  std::vector<Expr> stride_bytes;  ///< Of every axis but the first.
  Shape box;
  int swizzle_bytes = 0;  ///< 0, 32, 64 or 128.

  /// Whether they describe the same boxes, under whichever handles.
  bool operator==(const TensorMap& other) const;
};

/// What lowering decides about a launch. A GPU kernel's arguments are `tensors`, then
/// `tensor_maps` by value, then `scalars`.
struct Launch {
  std::vector<Buffer> tensors;
  std::vector<TensorMap> tensor_maps;
  std::vector<Expr> scalars;  ///< Variables: some of Function::scalars(), and `processors`.
  /// If defined, a variable that the launcher sets to the device's number of multiprocessors.
  Expr processors;
  /// If defined, a variable that says whether a CPU's tiles are as another block along x left them.
  Expr continues;
  BufferMap<int64_t> shared_offsets;  ///< In bytes. Tiles that are not live together may overlap.
  int64_t shared_bytes = 0;
  int cluster = 1;          ///< Consecutive blocks along x that form a cluster.
  int resident_blocks = 0;  ///< For __launch_bounds__; 0 for no demand.
  /// It may start before the stream's previous kernel ends, and waits for that itself.
  bool starts_early = false;
  BufferMap<int> alignments;  ///< The bytes to which a tensor's pointer must be aligned.
};

struct Kernel {
  std::string name;
  SourceLocation location;
  /// Of Function::scalars(). The kernel is skipped if this is false or the grid is empty.
  Expr condition = bool_constant(true);
  std::array<Expr, 3> grid{1, 1, 1};
  std::array<Expr, 3> block;  ///< Variables: the block's place in the grid.
  int threads = 128;
  Expr thread;  ///< A variable: the thread's flat index in its block.
  /// The tiles: every buffer that is neither Global nor a view. They start undefined.
  std::vector<Buffer> buffers;
  /// Layouts of shared tiles and fragments, given by the program or inferred.
  BufferMap<Handle<Layout>> layouts;
  BufferMap<Expr> safe_values;  ///< What a load outside a tensor gives, where that is not zero.
  BufferSet constants;          ///< Tensors that no earlier kernel is still writing.
  /// The stream's next kernel starts only once those before this one have ended.
  bool releases_late = false;
  BlockOrder order;  ///< What T.use_swizzle asks for.
  Plan plan;
  int fewest_stages = 0;  ///< If not 0, what it gets where the plan's stages do not fit.
  /// Which of the program's kernels this one is, or is a version or a part of.
  int origin = 0;
  bool is_auxiliary = false;  ///< A pass added it, to prepare or finish that kernel's work.
  std::string imported_source;
  Block body;
  Launch launch;

  Expr safe_value(const Buffer& tensor) const;
  /// Makes a tile and adds it to `buffers`.
  Buffer allocate(std::string name, DataType type, Scope scope, const Shape& shape,
                  SourceLocation where = {});
};

/// A tensor or a scalar.
struct Parameter {
  Buffer tensor;
  Expr scalar;  ///< A variable.
};

/// A decision that `explain()` reports.
struct Note {
  SourceLocation location;
  std::string text;
  bool warning = false;             ///< A slow path that the user should hear of without asking.
  Handle<tessellate::Cover> cover;  ///< The cover that the text tells of, if any.
};

struct Function {
  std::string name;
  SourceLocation location;
  std::vector<Parameter> parameters;
  /// Variables that are not parameters, and are read from the tensors' shapes and strides.
  std::vector<Expr> sizes;
  /// Tensors that the runtime allocates for the length of a call. One with strides gets no memory:
  /// see Builder::addressed.
  std::vector<Buffer> workspaces;
  /// Tensors that may overlap each other. No other tensor that is written overlaps any.
  BufferSet may_alias;
  /// Conditions on `scalars()` that the runtime checks on each call.
  std::vector<Assert> requirements;
  std::vector<Kernel> kernels;
  /// If there is one, the host runs it: For and If statements on `scalars()`, around Lets. Each Let
  /// sets a variable and launches the kernels. Its variables and counters are the last of `sizes`.
  Block schedule;
  std::vector<Note> notes;

  /// The tensor parameters, then the workspaces.
  std::vector<Buffer> tensors() const;
  /// The scalar parameters, then the sizes.
  std::vector<Expr> scalars() const;
};

}  // namespace smalti
