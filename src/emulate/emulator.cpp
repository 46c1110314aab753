#include "emulate/emulator.h"

#include <deque>
#include <mutex>

#include "emulate/cluster.h"
#include "interpret/interpreter.h"
#include "ir/printer.h"

namespace smalti::emulate {
namespace {

class GpuEmulator final : public Emulator {
 public:
  GpuEmulator(Function lowered, const Machine& machine, Function original)
      : function_(std::move(lowered)), original_(std::move(original)) {
    for (const Kernel& kernel : function_.kernels) {
      if (kernel.threads > 1024 || kernel.launch.shared_bytes > machine.shared_bytes_per_block) {
        internal_error("the block does not fit the machine", kernel.location);
      }
      programs_.emplace_back(function_, kernel, machine);
      launches_.emplace_back(function_, kernel);
    }
  }

  void run(const Call& call) const override {
    // A call that a GPU would refuse must not be rehearsed.
    for (const GpuLaunch& launch : launches_) launch.grid(call, kProcessors);
    interpret::check_parallel_loops(original_, call);
    std::vector<Traffic> traffic;
    for (size_t i = 0; i < programs_.size(); ++i) {
      const auto grid = launches_[i].grid(call, kProcessors);
      if (!grid) continue;
      Cluster cluster(programs_[i], launches_[i], call, kProcessors);
      for (uint32_t z = 0; z < (*grid)[2]; ++z) {
        for (uint32_t y = 0; y < (*grid)[1]; ++y) {
          for (uint32_t x = 0; x < (*grid)[0]; x += function_.kernels[i].launch.cluster) {
            cluster.run({x, y, z});
          }
        }
      }
      traffic.insert(traffic.end(), cluster.traffic().begin(), cluster.traffic().end());
    }
    const std::scoped_lock lock(mutex_);
    traffic_ = by_line(traffic);
  }

  std::string source() const override { return to_string(function_); }
  std::vector<Note> notes() const override { return function_.notes; }

  std::vector<Traffic> traffic() const override {
    const std::scoped_lock lock(mutex_);
    return traffic_;
  }

 private:
  Function function_;
  Function original_;
  std::deque<Program> programs_;
  std::vector<GpuLaunch> launches_;
  mutable std::mutex mutex_;
  mutable std::vector<Traffic> traffic_;
};

}  // namespace

std::unique_ptr<Emulator> compile(const Function& lowered, const Machine& machine,
                                  const Function& original) {
  return std::make_unique<GpuEmulator>(lowered, machine, original);
}

}  // namespace smalti::emulate
