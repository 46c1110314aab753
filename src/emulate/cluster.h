// The state of a running cluster of blocks; most kernels have one block in each.
//
// Warps take turns, each running until it must wait, and the lanes of a warp run together under a
// mask. No result rests on that schedule: any two accesses that another schedule could swap are a
// fault. For the same reason an asynchronous copy may move its bytes at once. Until it is waited
// for, nobody can touch them without a fault.
#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <span>
#include <unordered_map>
#include <utility>

#include "emulate/grid_history.h"
#include "emulate/history.h"
#include "emulate/program.h"
#include "emulate/progress.h"
#include "emulate/traffic.h"
#include "runtime/gpu_launch.h"

namespace smalti::emulate {

/// The address of a block's first byte of shared memory.
inline constexpr int64_t kSharedBase = 1024;

/// An If or a loop that a warp is inside.
struct Frame {
  Mask waiting = 0;   ///< The lanes that go on after it.
  Mask deferred = 0;  ///< Those for the other branch, or for the next iteration.
  int64_t count = 0;  ///< Iterations so far.
  Lanes extent;
};

/// What wgmma needs to know of a 32-bit register, as times of its warp.
struct RegisterUse {
  Time read = 0;
  Time written = 0;
  Time matrix_read = 0;
  Time matrix_written = 0;
  int matrix_step = 0;
};

/// Where a byte of a Storage that `loads_early` came from.
struct EarlyLoad {
  const Storage* tensor = nullptr;
  int64_t offset = 0;
};

/// What lies between one thread's atomics and its fences.
struct Fence {
  Clock seen;       ///< What its next acquire will make known.
  Clock published;  ///< What it knew at its last release.
};

struct Warp {
  Warp(const Program& program, int block, int first_thread, int first_agent);

  std::byte* registers_of(int lane) { return registers.data() + lane * defined.size(); }

  int block;         ///< In the cluster.
  int first_thread;  ///< In the block.
  Mask live;
  Mask active;
  size_t step = 0;
  std::vector<Lanes> variables;
  std::vector<Frame> frames;
  std::vector<std::byte> registers;
  std::vector<Mask> defined;  ///< For each byte of a thread's registers.
  std::vector<RegisterUse> register_uses;
  WarpOrder order;
  size_t turn = 0;  ///< The places in the program's grid that it has come to.
  /// The present one, as GridHistory numbers them.
  std::optional<uint32_t> visit;
  // Both are empty until they are needed.
  std::vector<EarlyLoad> early_loads;  ///< For each byte of `registers`.
  std::vector<Fence> fences;           ///< For each lane.

  /// When each group of asynchronous work that has not been waited for was closed.
  std::array<std::deque<Time>, kWarp> copy_groups;
  std::array<std::deque<Time>, kWarp> store_groups;
  std::deque<Time> matrix_groups;
  Time matrix_fence = 0;
  int64_t matrix_products = 0;
  int register_limit = 0;
  bool arrived = false;   ///< At the barrier of its present step,
  bool released = false;  ///< which has since opened.
  /// Whether it has arrived at the cluster's barrier and not yet got past the wait for it,
  bool owes_cluster_wait = false;
  std::shared_ptr<const Clock> cluster_opening;  ///< and what that made known, once it has opened.
};

/// A named barrier, or the barrier of the whole cluster.
struct Rendezvous {
  int expected = 0;  ///< Threads.
  int arrived = 0;
  Clock clock;
  std::vector<Warp*> waiters;
};

struct Mbarrier {
  struct Transfer {
    int64_t bytes = 0;
    int step = 0;
  };

  /// Its agents on Track::Barrier: one counts TMA loads, and the next counts phases.
  int counter = 0;
  int arrivals = 0;
  int pending = 0;
  int64_t expected_bytes = 0;
  int initialiser = 0;  ///< An agent.
  int init_step = 0;
  bool fenced = false;  ///< Whether TMA can see that it has been initialised.
  Time loads = 0;
  std::vector<Transfer> in_flight;
  Clock arriving;
  std::vector<Clock> phases;  ///< What each completed phase made known.
};

/// Something that must be over before a block exits.
struct Obligation {
  Track track = Track::Thread;
  Time time = 0;
  int step = 0;
};

struct BlockState {
  std::vector<std::byte> shared;
  std::vector<Cell> cells;
  /// The bytes that were stored from undefined registers; empty while there are none.
  std::vector<bool> undefined;
  std::array<Rendezvous, 16> barriers;
  std::map<int64_t, Mbarrier> mbarriers;  ///< By offset.
  /// For each agent, its last TMA store from this block, and its last arrival from another.
  std::map<std::pair<int, Track>, Obligation> obligations;
  int spare_registers = 0;  ///< Given up by one thread of each warp.
};

/// An evaluated Address.
struct Place {
  const Storage* storage = nullptr;
  bool uniform = false;
  Addresses offsets;  ///< In bytes from the start of the storage.
};

/// How memory is accessed, where that is not by a thread itself.
struct Route {
  Track track = Track::Thread;
  const Mbarrier* barrier = nullptr;  ///< For a TMA load.
  int block = -1;                     ///< Whose shared memory, if not the warp's own.
};

class Cluster {
 public:
  Cluster(const Program& program, const GpuLaunch& launch, const Call& call, int processors,
          Progress& progress);

  /// Has later runs note in `sample` what they store, and skip all blocks but the `chosen`, if any.
  void record(Sample& sample, const std::set<BlockIndex>& chosen);
  /// Runs the cluster that starts at this block of the grid.
  void run(const std::array<uint32_t, 3>& first_block);
  /// For each step, over all runs.
  const std::vector<Traffic>& traffic() const { return traffic_; }
  const std::vector<bool>& reached() const { return reached_; }

 private:
  struct Tensor {
    std::byte* data = nullptr;
    int64_t begin = 0;  ///< The offsets of its lowest byte, and past its highest.
    int64_t end = 0;
    bool is_contended = false;  ///< The kernel writes it, or a tensor that overlaps it.
    uint8_t* stored = nullptr;  ///< If not null, a flag for each byte.
  };

  // ---- cluster.cpp: scheduling and control flow. A step that gives false must be tried again.
  void reset(const std::array<uint32_t, 3>& first_block);
  bool advance(Warp& warp);
  bool run_control();
  bool run_statement();
  bool issue();
  void check_exit();
  [[noreturn]] void report_deadlock();

  const Step& step() const { return program_.steps[warp_->step]; }
  BlockState& block() { return blocks_[warp_->block]; }
  Traffic& counts() { return traffic_[warp_->step]; }
  /// "threads 32-35 of block (1, 0, 0)", for lanes of the warp whose first agent is `first`.
  std::string who(int first, Mask lanes) const;
  std::string who(Mask lanes) const { return who(warp_->order.first(), lanes); }
  /// "gemm.py:12 (mbarrier.wait)".
  std::string where(size_t step) const;
  [[noreturn]] void fault(const std::string& cause, const std::string& way_out = "") const;
  void require_whole_warp() const;

  // ---- blocks.cpp: what reaches beyond the cluster.
  /// Starts a place for each block of the cluster, and gives the first one's visit. Nothing if none
  /// of them is chosen.
  std::optional<uint32_t> visit_blocks(const std::vector<BlockIndex>& blocks);
  /// Gives whether the warp is to run the place that it has come to.
  bool enter_place();
  /// For one lane's access to the cell that holds `offset`.
  void check_other_blocks(const Storage& tensor, int64_t offset, const Record& access,
                          bool changes);
  /// With no `source`, the registers get something that is not checked.
  void note_early_load(const Place& registers, const Place* source, Mask mask, int bytes);
  void use_early_load(const Place& registers, Mask mask, int bytes);
  void order_by_atomic(const Atomic& atomic, const std::byte* place, int lane);

  // ---- statements.cpp: expressions, and the statements that are not instructions.
  /// The result is a variable or `scratch[0]`; later scratch values are overwritten.
  const Lanes& value(const Node& node, Mask mask, Lanes* scratch);
  const Lanes& choose(const Node& node, Mask mask, Lanes* scratch);
  /// Evaluate a step's operands in increasing order.
  const Lanes& operand(size_t index);
  const Lanes& defined_operand(size_t index, const char* role);
  /// An operand that is the same in every active lane.
  int64_t uniform_operand(size_t index);
  void require_defined(Mask undefined, const std::string& role) const;
  void run_store();
  void run_atomic(const Atomic& atomic);
  void run_exchange(const WarpExchange& exchange);
  void run_print(const Print& print);

  // ---- memory.cpp: checked accesses.
  Place locate(const Node& element, Mask mask, Lanes* scratch);
  Place place_operand(size_t index);
  uint64_t address_of(const Storage& storage, int64_t offset) const;
  std::string describe(const Storage* storage, int64_t offset) const;
  void check_bounds(const Place& place, Mask mask, int64_t bytes, int alignment) const;
  void count_traffic(const Place& place, Mask mask, int bytes, Use use);
  /// Checks for races, and gives the bytes. With no storage, `offset` is in all of shared memory.
  /// `value` is what a write will store, if threads may write the same in any order.
  std::byte* touch(const Storage* storage, int64_t offset, int64_t bytes, int lane, Use use,
                   const Route& route = {}, const std::byte* value = nullptr);
  /// Checks at once the lanes that read the same bytes of shared memory. Gives those that remain.
  Mask read_together(const Place& place, Mask mask, int bytes);
  [[noreturn]] void report(const Hazard& hazard, const Record& access, const Storage* storage,
                           int64_t offset) const;
  /// Checks an ordinary access against the wgmmas in flight.
  void use_registers(const Place& place, Mask mask, int64_t bytes, Use use);
  /// Registers and shared memory may hold undefined values; a tensor may not.
  Mask undefined_lanes(const Place& place, Mask mask, int64_t bytes) const;
  void set_defined(const Place& place, Mask mask, int64_t bytes, Mask undefined);
  /// The bytes of each lane, after every check. A write then stores `values`, `stride` apart.
  std::array<std::byte*, kWarp> read(const Place& place, Mask mask, int bytes);
  void write(const Place& place, Mask mask, int bytes, const std::byte* values, size_t stride,
             Mask undefined);

  // ---- copies.cpp: instructions that move data.
  void move();
  void move_remote();
  void convert_pair();
  void compute_word();
  void elect();
  void vector_add();
  void move_matrices(bool loads);
  void async_copy();
  void tensor_load(bool multicast);
  void tensor_store(bool adds);
  /// Calls `action(shared offset, tensor offset, bytes inside the tensor)` for each 16 bytes of the
  /// box that `lane` asks for, and gives the box's size.
  template <typename Action>
  int64_t for_each_piece(const Place& tile, size_t map, size_t first_coordinate, int lane,
                         const Action& action);
  void commit(std::array<std::deque<Time>, kWarp>& groups);
  void wait_for_groups(std::array<std::deque<Time>, kWarp>& groups, Track track);

  // ---- matrices.cpp: mma.sync and wgmma.
  struct Matrix;
  void multiply_accumulate();
  Place matrix_registers(size_t index);
  void gather(size_t index, const Place& registers, int first_row, Matrix& matrix);
  void gather_shared(size_t index, bool transposed, int first_row, Matrix& matrix);
  void start_async_use(size_t index, const Place& registers);
  void wait_for_matrices();

  // ---- barriers.cpp.
  bool named_barrier(bool waits);
  bool cluster_barrier();
  void open_cluster_barrier();
  bool leave_barrier();
  void warp_barrier();
  void init_mbarriers();
  void fence_mbarriers();
  Mbarrier& mbarrier(const Place& place, int lane, int block);
  void arrive(Meaning meaning);
  void settle(Mbarrier& barrier);
  bool wait_for_mbarrier();
  bool set_register_limit(bool grows);
  int remote_block(int64_t block, int lane) const;
  std::string describe_wait();

  const Program& program_;
  const Call& call_;
  int processors_;
  int agents_per_block_;
  std::vector<Tensor> tensors_;  ///< By Storage::number.
  std::vector<TensorMapValue> maps_;
  std::vector<const Storage*> map_tensors_;
  std::vector<Traffic> traffic_;
  std::vector<bool> reached_;
  std::vector<Lanes> scratch_;
  Progress& progress_;
  GridHistory history_;
  uint32_t group_ = 0;
  std::set<BlockIndex> chosen_;
  Sample* sample_ = nullptr;

  std::array<uint32_t, 3> first_block_{};
  std::vector<BlockState> blocks_;
  std::vector<Warp> warps_;
  std::vector<std::optional<uint32_t>> turns_;  ///< What `visit_blocks` gave for each.
  Warp* warp_ = nullptr;                        ///< The one that is running.
  bool is_loading_early_ = false;
  Rendezvous cluster_barrier_;
  int mbarrier_counters_ = 0;
  std::unordered_map<uint64_t, Cell> global_cells_;
  /// What atomics with release order have published at each place.
  std::map<const std::byte*, Clock> released_;
  uint64_t changes_ = 0;  ///< The writes so far that altered memory or registers.
};

}  // namespace smalti::emulate
