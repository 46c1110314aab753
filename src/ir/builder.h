// Builds a function statement by statement, and refuses what the language does not allow.
//
//   Builder b("scale");
//   const Expr n = variable("n");
//   const Buffer x = b.tensor("x", kFloat32, {n});
//   b.launch({ceil_div(n, 256)}, 128, [&](const Indices& block) {
//     const Buffer tile = b.fragment("tile", kFloat32, {256});
//     b.copy(load(x, {block[0] * 256}), tile);
//     b.parallel({256}, [&](const Indices& i) { b.store(tile, i, load(tile, i) * 2); });
//     b.copy(tile, load(x, {block[0] * 256}));
//   });
//   const Function function = b.finish();
//
// Every refusal is a CompileError at the location last given to `at`.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "ir/function.h"
#include "ir/slice.h"
#include "ir/tensor_order.h"

namespace smalti {

using Indices = std::vector<Expr>;

/// As Python's `range`.
struct Range {
  Expr start = 0;
  Expr stop;
  Expr step = 1;
};

struct CopyOptions {
  std::optional<AtomicOp> combine;
  CopyPath path = CopyPath::Any;
  Expr barrier;  ///< The mbarrier that a TensorMap load signals.
  Eviction eviction = Eviction::Normal;
};

struct GemmOptions {
  bool transpose_a = false;
  bool transpose_b = false;
  Expr clear = bool_constant(false);
  WarpPolicy policy = WarpPolicy::Square;
  bool self_timed = false;
  std::optional<Slice> metadata;  ///< Of a sparse `a`.
  bool transpose_metadata = false;
};

struct ReduceOptions {
  int axis = -1;
  bool clear = true;
  bool absolute = false;
  bool propagate_nan = false;
};

/// The function of the Extern statement that stands for a barrier of the whole grid, until the
/// driver splits the kernel there. No C++ function has this name.
inline constexpr const char* kGridBarrier = "grid.sync";

/// Refuses an expression that is too large or too deep to compile.
void check_size(const Expr& expr);

class Builder {
 public:
  explicit Builder(std::string name, SourceLocation location = {});

  /// Where the statements that follow come from.
  void at(SourceLocation location) { location_ = std::move(location); }
  const SourceLocation& location() const { return location_; }
  Function finish();

  // ---- Parameters. A variable that first appears in a tensor's shape or strides is a size.

  Buffer tensor(std::string name, DataType type, Indices shape, Indices strides = {});
  Expr scalar(std::string name, DataType type);
  Buffer workspace(std::string name, DataType type, Indices shape);
  /// A tensor that may lie anywhere in memory. It gets a first axis that runs over every address,
  /// in steps of the alignment that it needs: the index there says where the tensor is.
  Buffer addressed(std::string name, DataType type, Indices shape, Indices strides = {});
  void may_alias(const Buffer& tensor);

  // ---- Tiles. One may be allocated anywhere in a kernel, and lasts to the kernel's end.

  Buffer allocate(std::string name, DataType type, Scope scope, const Indices& shape);
  Buffer shared(std::string name, DataType type, const Indices& shape);
  Buffer fragment(std::string name, DataType type, const Indices& shape);
  /// A variable of each thread: a Local buffer of one element. Returns its Load.
  Expr mutable_variable(std::string name, DataType type, const Expr& initial = 0);
  /// A fragment into which the iterations of a parallel loop may merge: `r[i] = r[i] op x`.
  Buffer reducer(std::string name, DataType type, const Indices& shape, Op op);
  Buffer barriers(std::string name, const std::vector<int>& arrivals);
  /// Adds the map to the launch, and returns the Address by which instructions name it.
  Expr tensor_map(TensorMap map);
  /// The same bytes with another shape or type.
  Buffer view(const Buffer& buffer, DataType type, Indices shape);

  // ---- Blocks. Each `begin_` is closed by `end`.

  /// Returns the block's place on each axis of the grid.
  Indices begin_kernel(const Indices& grid, int64_t threads);
  /// Returns the loop's value.
  Expr begin_loop(std::string name, const Range& range, LoopKind kind = LoopKind::Serial,
                  int64_t stages = 0);
  /// A parallel loop that is all of another's body joins it; any other inside one runs serially.
  Indices begin_parallel(const Indices& extents, const std::vector<std::string>& names = {},
                         Handle<Layout> layout = {}, bool is_async = false);
  /// Outside a kernel, the condition decides whether the kernels inside it are launched.
  void begin_if(const Expr& condition);
  void begin_else();
  /// After `begin_expression`, the statements since then run before each test.
  void begin_while(const Expr& condition);
  void begin_threads(ThreadRange range);
  void end();

  /// Brackets the making of a value that is evaluated only on some condition, so that it can leave
  /// no statement behind. `end_expression` returns `value` with the bracket's `let`s written out.
  void begin_expression();
  Expr end_expression(const Expr& value);

  // ---- The same blocks, with their bodies as functions.

  using Body = std::function<void()>;
  void launch(const Indices& grid, int64_t threads,
              const std::function<void(const Indices&)>& body);
  void loop(const Expr& extent, const std::function<void(const Expr&)>& body,
            LoopKind kind = LoopKind::Serial);
  void pipelined(const Expr& extent, int64_t stages, const std::function<void(const Expr&)>& body);
  void parallel(const Indices& extents, const std::function<void(const Indices&)>& body);
  void when(const Expr& condition, const Body& then_body, const Body& else_body = {});

  // ---- The open kernel.

  bool in_kernel() const { return kernel_.has_value(); }
  /// For its indices and annotations.
  Kernel& kernel();
  /// The threads that run the statements being added.
  ThreadRange threads();
  void safe_value(const Buffer& tensor, const Expr& value);
  void constant(const Buffer& tensor);
  /// Throughout the kernel, the tensor's element at `variables` is stored at `place` in a dense
  /// array of that shape.
  void store_as(const Buffer& tensor, Indices variables, Indices place, Indices shape);
  /// A layout for a tile. That of a shared operand of a gemm is the back end's to choose.
  void suggest_layout(const Buffer& tile, Handle<Layout> layout);
  /// How many threads run the statements being added, if their index alone decides it.
  std::optional<int> active_threads();
  void note(std::string text, bool warning = false);

  // ---- Statements of one thread. Values are cast to the type of what they are stored in.

  /// The value as it is now. Constants and variables stand for themselves.
  Expr let(std::string name, const Expr& value);
  /// The place in the open kernel that the statements have reached.
  struct Moment {
    uint64_t block = 0;
    size_t statements = 0;
  };
  Moment now() const;
  /// What `value` was at that moment. If a later statement may have changed what it reads, this is
  /// a variable that is defined back there.
  Expr value_at(const Moment& moment, const Expr& value);
  /// Whether `expr` is known to be made of constants, sizes and counters alone.
  bool is_position(const Expr& expr) const;
  /// `expr` with the `let`s of indices written out, as far as they read no memory.
  Expr expand(const Expr& expr) const;
  /// `element` is a Load or an Address.
  void store(const Expr& element, const Expr& value);
  void store(const Buffer& buffer, Indices indices, const Expr& value);
  /// Returns the value that was there before, if asked for or if `op` is a Load.
  Expr atomic(AtomicOp op, const Expr& element, const Expr& value,
              MemoryOrder order = MemoryOrder::Relaxed, bool return_previous = false);
  Expr exchange(Exchange mode, const Expr& value, const Expr& lane = {}, int width = 32,
                const Expr& members = {});
  void barrier(bool warp_only = false);
  /// Waits for every block.
  void grid_barrier();
  /// The thread does nothing more in this kernel.
  void thread_return();
  void break_loop();
  void continue_loop();
  void print(std::string text, Indices values);
  /// Outside a kernel, a condition on sizes and scalars that each call must meet.
  void require(const Expr& condition, std::string message);
  Expr call_extern(std::string function, Indices arguments, std::optional<DataType> result);
  void issue(Handle<Instruction> instruction, Indices operands);

  // ---- Tile operations. A copy or fill with dynamic extents becomes a parallel loop. A copy stays
  // inside both slices: past the end of the source's, the destination gets the safe value.

  void copy(Slice source, Slice destination, const CopyOptions& options = {});
  void fill(const Slice& destination, const Expr& value);
  void gemm(const Slice& a, const Slice& b, const Slice& c, const GemmOptions& options = {});
  void reduce(Op op, const Slice& source, const Slice& destination,
              const ReduceOptions& options = {});
  void scan(Op op, Slice source, Slice destination, int axis = 0, bool reverse = false);
  /// Prints a line for each element: the text, the indices and the value.
  void print_tile(const std::string& text, const Slice& tile);

 private:
  enum class BlockKind : uint8_t { Kernel, If, For, While, Parallel, Threads, Expression };

  /// A block that has begun and not ended.
  struct Open {
    BlockKind kind = BlockKind::Kernel;
    SourceLocation location;
    Block body;
    Indices defined;                 ///< The variables that end with it.
    int64_t weight = 0;              ///< Its statements, once unrolled.
    Expr condition;                  ///< Of an If or While.
    std::optional<Block> then_body;  ///< Of an If that has reached its else.
    For loop;
    Parallel parallel;
    ThreadRange range;
    uint64_t serial = 0;             ///< Each side of an If has its own.
    std::vector<size_t> late_reads;  ///< The moments at which `value_at` has added a statement.
  };

  [[noreturn]] void fail(std::string cause, std::string way_out = "") const;
  /// Refuses variables and tiles that do not exist here.
  void check(const Expr& expr) const;
  Expr as_index(const Expr& value, const std::string& what) const;
  Indices as_shape(Indices shape, const std::string& name) const;
  Buffer make_tensor(std::string name, DataType type, Indices shape, Indices strides) const;
  Expr define(std::string name, DataType type);
  void forget(Open& block);
  Open& open(BlockKind kind);
  const Open* innermost(std::initializer_list<BlockKind> kinds) const;
  void add(Stmt stmt, int64_t weight = 1);
  template <typename T>
  void emit(T op) {
    const Stmt stmt(location_, std::move(op));
    check(stmt);
    add(stmt);
  }
  void check(const Stmt& stmt) const;
  void end_kernel(Open& block);
  void apply_layouts();
  void end_parallel(Open& block);
  void check_collective(const std::string& operation) const;
  void check_atomic(AtomicOp op, const Buffer& buffer) const;
  void check_inside(const Slice& slice) const;
  void check_metadata(const Gemm& gemm, int64_t rows, int64_t columns) const;
  Region static_region(const std::string& operation, const Slice& slice) const;
  int axis_of(const Slice& slice, int axis) const;
  void copy_whole(const Slice& source, const Slice& destination, const CopyOptions& options);
  void copy_clipped(const Slice& source, const Slice& destination, const Shortfall& shortfall,
                    const CopyOptions& options);
  void copy_elements(const Slice& source, const Slice& destination, const Shortfall& shortfall,
                     const CopyOptions& options);
  void move_element(const Expr& value, const Expr& target, const CopyOptions& options);
  void for_each_element(const Slice& slice, bool in_one_thread,
                        const std::function<void(const Indices&)>& body);

  Function function_;
  std::optional<Kernel> kernel_;
  std::vector<Open> blocks_;
  SourceLocation location_;
  std::unordered_set<uint64_t> visible_;  ///< Variables, by serial number.
  std::unordered_set<uint64_t> ended_;
  std::unordered_set<uint64_t> buffers_;
  ExprMap<Expr> expansions_;
  ExprSet data_;  ///< The variables that are not positions.
  uint64_t blocks_opened_ = 0;
  BufferMap<Combiner> reducers_;   ///< Of the open kernel.
  BufferMap<TensorOrder> orders_;  ///< Of the open kernel.
  int64_t statements_ = 0;
};

}  // namespace smalti
