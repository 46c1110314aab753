// Statements. Tile operations and per-thread statements mix freely.
//
// The threads of a block run in step: a statement takes effect for all of them before the next
// begins, so the compiler inserts the barriers. The exception is code under a condition that
// varies by thread, where only explicit barriers order threads.
//
// A *collective* statement (Parallel, Copy, Fill, Gemm, Reduce, Scan) happens once, shared among
// the threads of the enclosing Threads statement, or else of the block. Every other statement runs
// in each thread. So does a Copy or Fill that has a Local operand or stands inside a Parallel loop.
//
// Outside a Global buffer, a load gives the buffer's safe value and a store or atomic is dropped.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ir/buffer.h"
#include "ir/expr.h"

namespace smalti {

class Layout;
struct Instruction;
namespace tessellate {
struct Cover;
}

/// A reference to something that a later folder defines, with the text that stands for it.
template <typename T>
struct Handle {
  std::shared_ptr<const T> value;
  std::string text;

  explicit operator bool() const { return value != nullptr; }
  const T& operator*() const { return *value; }
  const T* operator->() const { return value.get(); }
};

enum class StmtKind : uint8_t {
  Let,
  Store,
  Atomic,
  WarpExchange,
  Barrier,
  Print,
  Assert,
  Extern,
  Issue,
  If,
  For,
  While,
  Break,
  Continue,
  Threads,
  Parallel,
  Copy,
  Fill,
  Gemm,
  Reduce,
  Scan,
};

class Stmt {
 public:
  template <typename T>
  Stmt(SourceLocation location, T op)
      : op_(std::make_shared<const T>(std::move(op))),
        location_(std::move(location)),
        kind_(T::kKind) {}

  StmtKind kind() const { return kind_; }
  const SourceLocation& location() const { return location_; }
  /// The same for copies of one statement, and for no other.
  const void* identity() const { return op_.get(); }

  /// The statement as a `T`, or null if it is of another kind.
  template <typename T>
  const T* as() const {
    return kind_ == T::kKind ? static_cast<const T*>(op_.get()) : nullptr;
  }
  /// Another statement at this one's location.
  template <typename T>
  Stmt with(T op) const {
    return Stmt(location_, std::move(op));
  }

 private:
  std::shared_ptr<const void> op_;
  SourceLocation location_;
  StmtKind kind_;
};

using Block = std::vector<Stmt>;

inline void append(Block& block, const Block& more) {
  block.insert(block.end(), more.begin(), more.end());
}

// ---- Statements of one thread. One that has a `variable` defines it to the end of its block.

struct Let {
  static constexpr StmtKind kKind = StmtKind::Let;
  Expr variable;
  Expr value;
};

struct Store {
  static constexpr StmtKind kKind = StmtKind::Store;
  Expr target;  ///< An Address.
  Expr value;   ///< Of the buffer's type.
};

enum class AtomicOp : uint8_t { Add, Min, Max, And, Or, Xor, Exchange, Load };
enum class MemoryOrder : uint8_t { Relaxed, Acquire, Release, AcquireRelease, Sequential };

struct Atomic {
  static constexpr StmtKind kKind = StmtKind::Atomic;
  AtomicOp op = AtomicOp::Add;
  Expr target;    ///< An Address in global or shared memory.
  Expr value;     ///< Of the buffer's type; undefined for a Load.
  Expr variable;  ///< Optional: receives the value that was there before.
  MemoryOrder order = MemoryOrder::Relaxed;
};

enum class Exchange : uint8_t { Index, Xor, Up, Down, Ballot };

/// A shuffle or vote among the 32 threads of a warp, with the meaning of CUDA's `__shfl_*_sync`
/// and `__ballot_sync`.
struct WarpExchange {
  static constexpr StmtKind kKind = StmtKind::WarpExchange;
  Exchange mode = Exchange::Index;
  Expr variable;  ///< Of the value's type; a uint32 for a Ballot.
  Expr value;
  Expr lane;  ///< The source lane, XOR mask or distance; undefined for a Ballot.
  int width = 32;
  Expr members;  ///< A uint32 mask of the lanes that take part; undefined for all.
};

/// Waits for the threads of the enclosing Threads statement or block, or for those of the warp.
struct Barrier {
  static constexpr StmtKind kKind = StmtKind::Barrier;
  bool warp_only = false;
};

/// Prints one line: the text, then each value after a space.
struct Print {
  static constexpr StmtKind kKind = StmtKind::Print;
  std::string text;
  std::vector<Expr> values;
};

struct Assert {
  static constexpr StmtKind kKind = StmtKind::Assert;
  Expr condition;
  std::string message;
};

/// Calls a function of the kernel's imported source. An Address argument passes a pointer, through
/// which the callee may read and write.
struct Extern {
  static constexpr StmtKind kKind = StmtKind::Extern;
  std::string function;
  std::vector<Expr> arguments;
  Expr variable;           ///< Optional: receives the result.
  uint64_t read_only = 0;  ///< A bit for each argument through which it only reads.
};

/// Runs an entry of the instruction table, with one expression for each of its operands.
struct Issue {
  static constexpr StmtKind kKind = StmtKind::Issue;
  Handle<Instruction> instruction;
  std::vector<Expr> operands;
};

// ---- Control.

struct If {
  static constexpr StmtKind kKind = StmtKind::If;
  Expr condition;
  Block then_body;
  Block else_body;
};

/// How to run a loop. None changes its meaning.
enum class LoopKind : uint8_t {
  Serial,
  Unrolled,
  Vectorized,
  Rolled,  ///< The native compiler must not unroll it.
};

/// Counts `variable` from 0 to `extent` - 1; the extent is evaluated once. The builder states other
/// ranges in these terms.
struct For {
  static constexpr StmtKind kKind = StmtKind::For;
  Expr variable;
  Expr extent;
  Block body;
  LoopKind kind = LoopKind::Serial;
  int stages = 0;  ///< Above 0 for a pipelined loop: the buffers to give each copied tile.
};

struct While {
  static constexpr StmtKind kKind = StmtKind::While;
  Expr condition;
  Block body;
};

struct Break {
  static constexpr StmtKind kKind = StmtKind::Break;
};

/// In a Parallel loop, ends one iteration.
struct Continue {
  static constexpr StmtKind kKind = StmtKind::Continue;
};

struct ThreadRange {
  int first = 0;
  int count = 0;

  friend bool operator==(const ThreadRange&, const ThreadRange&) = default;
};

/// Only the threads in `range` run the body, and its collective statements are theirs alone.
struct Threads {
  static constexpr StmtKind kKind = StmtKind::Threads;
  ThreadRange range;
  Block body;
};

// ---- Collective statements.

/// Runs each point of `extents` once, in any order, on any thread. A Local buffer that the body
/// writes is a temporary of one iteration.
struct Parallel {
  static constexpr StmtKind kKind = StmtKind::Parallel;
  std::vector<Expr> variables;
  std::vector<Expr> extents;
  Block body;
  Handle<Layout> layout;  ///< Optional: which thread runs which point.
  /// Set by a GPU back end on a loop that only loads a shared tile: as for CopyPath::Async.
  bool is_async = false;
};

/// How a GPU moves a tile.
enum class CopyPath : uint8_t {
  Any,
  NoTensorMap,  ///< The program forbids TMA.
  Async,        ///< By cp.async; a later statement commits it and waits.
  TensorMap,    ///< By TMA: a load signals `barrier`, a store passes through `staging`.
};

/// How long the L2 cache is to keep what TMA loads.
enum class Eviction : uint8_t { Normal, First, Last };

/// Copies and casts. The two regions have the same long extents, and their long axes pair in order.
/// The whole source is read before any of the destination is written.
struct Copy {
  static constexpr StmtKind kKind = StmtKind::Copy;
  Region source;
  Region destination;
  std::optional<AtomicOp> combine;  ///< If set, merges into the destination atomically.
  CopyPath path = CopyPath::Any;
  Expr barrier;          ///< An Address.
  Expr staging;          ///< An Address.
  int shared_axis = -1;  ///< A cluster's blocks along this axis of the grid share a TensorMap load.
  Eviction eviction = Eviction::Normal;
};

struct Fill {
  static constexpr StmtKind kKind = StmtKind::Fill;
  Region destination;
  Expr value;  ///< Of the buffer's type.
};

enum class WarpPolicy : uint8_t { Square, FullRow, FullCol };

/// c += a × b, over the last two axes of each region; any axes before those have extent 1. Products
/// are summed in c's type or a wider one, in any order.
///
/// With `metadata`, a is 2:4 sparse and holds only the half of each row that is kept. Four bits,
/// from the least significant on, give the two places that a group of four keeps, which must
/// differ. At 32 bits a group is two elements, and the places are those of the kept one's halves.
struct Gemm {
  static constexpr StmtKind kKind = StmtKind::Gemm;
  Region a;  ///< (m, k), or (k, m) if transposed.
  Region b;  ///< (k, n), or (n, k) if transposed.
  Region c;
  bool transpose_a = false;
  bool transpose_b = false;
  Expr clear = bool_constant(false);  ///< If true, c is overwritten.
  WarpPolicy policy = WarpPolicy::Square;
  Handle<Instruction> instruction;  ///< Chosen by a back end.
  bool self_timed = false;          ///< The program itself waits for an asynchronous instruction.
  Handle<tessellate::Cover> cover;  ///< Chosen by a back end: what computes each part.
  Region metadata;  ///< Optional: (m, words) of integers, or (words, m) if transposed.
  bool transpose_metadata = false;

  bool is_sparse() const { return metadata.origin.defined(); }
  int64_t m() const { return c.extents[c.extents.size() - 2]; }
  int64_t n() const { return c.extents.back(); }
  int64_t k() const { return b.extents[b.extents.size() - (transpose_b ? 1 : 2)]; }
  /// The steps of k that four bits of the metadata describe.
  int64_t sparse_group() const { return a.type().bits == 32 ? 2 : 4; }
};

/// How a reduction or scan merges values.
struct Combiner {
  Op op = Op::Add;  ///< Add, Mul, Min, Max, BitAnd, BitOr or BitXor.
  bool propagate_nan = false;

  Expr identity(DataType type) const;
  Expr operator()(const Expr& a, const Expr& b) const;
};

/// Reduces `axis` of the source. The source's other long axes pair in order with the long axes of
/// the destination. Elements are cast to the destination's type, then merged in that type or a
/// wider one, in any order.
struct Reduce {
  static constexpr StmtKind kKind = StmtKind::Reduce;
  Region source;
  Region destination;
  int axis = 0;
  Combiner combiner;
  bool absolute = false;  ///< Takes each element's absolute value first.
  bool clear = true;      ///< If false, the old destination is merged in once.

  /// What is merged for an element of the source, in the destination's type.
  Expr term(const Expr& element) const;
};

/// An inclusive scan along `axis` of the source, in the destination's type or a wider one. The
/// regions pair as a Copy's do, and may be the same.
struct Scan {
  static constexpr StmtKind kKind = StmtKind::Scan;
  Region source;
  Region destination;
  int axis = 0;
  Combiner combiner;
  bool reverse = false;
};

/// Whether the statement is shared among threads, given that it is not inside a Parallel loop.
bool is_collective(const Stmt& stmt);
/// The variable that the statement defines for the rest of its block, if any.
Expr defined_variable(const Stmt& stmt);

}  // namespace smalti
