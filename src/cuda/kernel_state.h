// The state of one kernel on its way to GPU code, which the passes hand on.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "arch/machine.h"
#include "arith/analyzer.h"
#include "cost/fit.h"
#include "passes/pass.h"

namespace smalti::cuda {

inline constexpr int kVectorBytes = 16;
using cost::kFewestRegisters;
using cost::kReservedSharedBytes;
using cost::kWarpgroup;
using cost::kWorkingRegisters;

/// Stages of shared tiles that the producer fills by TMA and the consumers hand back.
struct Ring {
  Buffer full;   ///< An mbarrier for each stage: its tiles have arrived.
  Buffer empty;  ///< An mbarrier for each stage: every consumer warp is done with it.
  // Each thread's Locals.
  Buffer next;    ///< The stage that it waits for next.
  Buffer phase;   ///< Of that stage's barriers.
  Buffer oldest;  ///< The stage that it hands back next.
  BufferSet tiles;
  int stages = 1;
  int sites = 0;  ///< The places in the program that fill it.
  bool multicast = false;

  /// Whether consumers may hold one stage while they wait for a later load, without deadlock.
  bool allows_late_release() const { return stages >= 2 && sites == 1; }
};

/// Where a statement stands.
struct Site {
  Analyzer& analyzer;
  ThreadRange range;
  Expr thread;  ///< The thread's index within `range`.
  bool in_loop = false;

  bool has_whole(int group) const { return range.first % group == 0 && range.count % group == 0; }
};

using SiteRewriter = std::function<void(const Stmt&, const Site&, Block&)>;

struct Lowering {
  const Function& function;
  const Machine& machine;
  const CompileOptions& options;
  Kernel kernel;  ///< Each pass leaves in its plan what it has done.
  std::vector<Note> notes;

  bool may_split_factors = true;  ///< False once their parts are known not to fit.
  /// With a producer, the kernel's body ends in two Threads statements: the producer's, then the
  /// consumers'.
  bool has_producer = false;
  std::vector<Ring> rings;
  BufferSet staged;  ///< The shared tiles whose first axis is a pipeline's stages.
  /// The fragments whose every value goes into a reduction as it is made, and needs no register.
  BufferSet fleeting;
  bool persistent = false;  ///< Each block runs the two roles for many points of the grid.
  std::array<int, 3> cluster{1, 1, 1};  ///< The neighbours that share loads, along each grid axis.
  int resident_blocks = 1;              ///< On one multiprocessor, as far as they can be foreseen.
  cost::Footprint footprint;
  int named_barriers = 1;  ///< The first id that is free.
  /// The thread's warp, as a value that the native compiler knows to be the same across the warp.
  Expr warp = variable("warp");
  /// What the consumers do last.
  Block epilogue;

  int cluster_size() const { return cluster[0] * cluster[1] * cluster[2]; }
  /// How far apart, in the cluster, neighbours along that axis are.
  int cluster_stride(int axis) const {
    return axis == 0 ? 1 : cluster_stride(axis - 1) * cluster[axis - 1];
  }
  int consumer_threads() const { return kernel.threads - (has_producer ? kWarpgroup : 0); }
  const Layout& layout(const Buffer& buffer) const { return *kernel.layouts.at(buffer); }
  bool has_layout(const Buffer& buffer) const { return kernel.layouts.contains(buffer); }
  Buffer allocate(std::string name, DataType type, Scope scope, const Layout& layout,
                  const SourceLocation& location);
  /// A shared tile that holds `stages` copies of `tile`, along a new first axis.
  Buffer allocate_stages(const Buffer& tile, int stages);
  int take_named_barrier(const SourceLocation& location);
  void note(const SourceLocation& location, std::string text, bool warning = false);

  /// Rewrites the kernel's statements, bodies first. It does not enter Parallel loops.
  void rewrite(const SiteRewriter& rewriter);
};

Stmt issue(const SourceLocation& location, const std::string& name,
           std::vector<Expr> operands = {});
/// Null unless the statement issues an instruction with that meaning.
const Issue* as_issue(const Stmt& stmt, Meaning meaning);
/// Null unless the statement is a Gemm that runs asynchronously.
const Gemm* as_async_gemm(const Stmt& stmt);
/// Whether the statement starts to load a shared tile by cp.async.
bool is_async_load(const Stmt& stmt);
/// An unrolled loop; `body` gets its variable. A single trip needs no loop.
Block unrolled(const SourceLocation& location, const std::string& name, int64_t extent,
               const std::function<Block(const Expr&)>& body);
/// What the kernel's instructions and the layouts so far show of it: all but the two peaks.
cost::Footprint register_footprint(const Kernel& kernel);
/// The 32-bit registers that a thread needs for a fragment.
int64_t registers_for(const Layout& layout, DataType type);

}  // namespace smalti::cuda
