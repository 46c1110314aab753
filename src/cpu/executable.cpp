#include "cpu/executable.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <optional>
#include <utility>

#include "arch/processor.h"
#include "cpu/native_library.h"
#include "cpu/run_log.h"
#include "runtime/interrupt.h"
#include "runtime/thread_pool.h"

namespace smalti::cpu {
namespace {

/// What `machine` has and this CPU lacks, or "".
std::string missing_here(const Machine& machine) {
  const Machine& host = host_machine();
  if (machine.architecture != host.architecture) return machine.architecture;
  for (const std::string& feature : machine.features) {
    if (!can_run(host.features, feature)) return feature;
  }
  return "";
}

/// What stops every thread of one launch.
class Interruption {
 public:
  using Scope = ThreadCurrent<Interruption>;

  /// Generated code calls this, and cannot pass an exception on.
  static bool stops() {
    Interruption* current = Scope::get();
    try {
      if (!current->has_come_) poll_interrupt();
    } catch (...) {
      current->cause_ = std::current_exception();
      current->has_come_ = true;
    }
    return current->has_come_;
  }

  bool has_come() const { return has_come_; }
  void rethrow() const {
    if (has_come_) std::rethrow_exception(cause_);
  }

 private:
  std::atomic<bool> has_come_{false};
  std::exception_ptr cause_;
};

/// A call's scalars, as generated code takes them. A few need no allocation.
class ScalarBits {
 public:
  explicit ScalarBits(const Call& call) {
    if (call.scalars.size() > few_.size()) many_.resize(call.scalars.size());
    uint64_t* next = many_.empty() ? few_.data() : many_.data();
    for (const Scalar& scalar : call.scalars) *next++ = scalar.bits;
  }

  const uint64_t* data() const { return many_.empty() ? few_.data() : many_.data(); }

 private:
  std::array<uint64_t, 16> few_;
  std::vector<uint64_t> many_;
};

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(const Function& function, Source source, const Machine& machine)
      : source_(std::move(source)), notes_(function.notes), missing_(missing_here(machine)) {
    if (!missing_.empty()) return;
    library_.emplace(source_.text, source_.flags, function.location);
    *library_->function<bool (*)()>("smalti_stops") = Interruption::stops;
    for (size_t number = 0; number < function.kernels.size(); ++number) {
      kernels_.push_back({library_->function<Grid>(fmt::format("smalti_grid_{}", number)),
                          library_->function<Run>(fmt::format("smalti_run_{}", number)),
                          function.kernels[number].location, source_.blocks_between_polls[number]});
    }
  }

  void run(const Call& call) const override {
    if (!library_) {
      throw Error(
          fmt::format("the kernel was compiled for a machine with {}, which this one lacks. "
                      "Compile it for target=\"cpu\" to run it here.",
                      missing_));
    }
    RunLog::note(*this, call);
    const ScalarBits scalars(call);
    for (const Entry& kernel : kernels_) launch(kernel, call.tensors.data(), scalars.data());
  }

  bool is_brief(const Call& call) const override {
    constexpr int64_t kBriefCallsInPoll = 1 << 12;
    if (source_.has_long_loops || kernels_.size() != 1 ||
        kernels_[0].blocks_between_polls < kBriefCallsInPoll)
      return false;
    // Only one block, since more would wait for the pool, which another thread may hold.
    std::array<int64_t, 4> grid{};
    kernels_[0].grid(ScalarBits(call).data(), grid.data());
    return std::max({grid[0], grid[1], grid[2]}) <= 1;
  }

  std::string source() const override { return source_.text; }
  std::vector<Note> notes() const override { return notes_; }

 private:
  using Grid = void(const uint64_t*, int64_t*);
  using Run = int(void* const*, const uint64_t*, char*, int64_t*, int64_t, bool);

  struct Entry {
    Grid* grid;
    Run* run;
    SourceLocation location;
    int64_t blocks_between_polls;
  };

  void launch(const Entry& kernel, void* const* tensors, const uint64_t* scalars) const {
    std::array<int64_t, 4> grid{};
    kernel.grid(scalars, grid.data());
    int64_t blocks = 0;
    if (__builtin_mul_overflow(grid[0], grid[1], &blocks) ||
        __builtin_mul_overflow(blocks, grid[2], &blocks)) {
      throw CheckError(kernel.location, "the grid has more than 2^63 blocks");
    }
    Interruption interruption;
    const auto run_blocks = [&](int64_t block, int64_t end, bool resumes) {
      if (interruption.has_come()) return;
      const Interruption::Scope scope(interruption);
      char* const scratch = scratch_memory(source_.scratch_bytes);
      int failed = 0;
      while (true) {
        const int64_t stop = block + std::min(end - block, kernel.blocks_between_polls);
        failed = kernel.run(tensors, scalars, scratch, &block, stop, resumes);
        if (failed != 0 || stop == end || Interruption::stops()) break;
        block = stop;
        resumes = block % grid[0] != 0;
      }
      if (failed <= 0) return;
      const Stmt& assertion = source_.assertions[failed - 1];
      const std::string& message = assertion.as<Assert>()->message;
      throw CheckError(assertion.location(),
                       fmt::format("assertion failed in block ({}, {}, {}){}{}", block % grid[0],
                                   block / grid[0] % grid[1], block / grid[0] / grid[1],
                                   message.empty() ? "" : ": ", message));
    };
    if (blocks == 1) {
      run_blocks(0, 1, false);
    } else {
      const Interruption::Scope scope(interruption);
      parallel_rows(blocks, grid[3], std::cref(run_blocks), Interruption::stops);
    }
    interruption.rethrow();
  }

  Source source_;
  std::vector<Note> notes_;
  std::string missing_;
  std::optional<NativeLibrary> library_;
  std::vector<Entry> kernels_;
};

}  // namespace

std::unique_ptr<Executable> make_executable(const Function& function, Source source,
                                            const Machine& machine) {
  return std::make_unique<CpuExecutable>(function, std::move(source), machine);
}

}  // namespace smalti::cpu
