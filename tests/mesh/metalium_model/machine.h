// A model of the part of the present TT-Metalium that emitted projects use, which runs them on the
// host. It is written from the API's documented meaning, and is no evidence about a real chip's
// timing or rounding. Each kernel of each core is a coroutine; a transfer lands only at its
// barrier.
#pragma once

#include <ucontext.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

enum class MathFidelity { LoFi, HiFi2, HiFi3, HiFi4 };

namespace tt {
enum class ARCH { WORMHOLE_B0, BLACKHOLE };
}  // namespace tt

namespace model {

inline void require(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "the model of TT-Metalium found a fault: %s\n", fault);
  std::exit(1);
}

/// As TT-Metalium 0.81 lays out a core of the chip that MODEL_ARCH names.
constexpr bool kIsBlackhole = tt::ARCH::MODEL_ARCH == tt::ARCH::BLACKHOLE;
constexpr uint32_t kScratchpad = (kIsBlackhole ? 1536 : 1464) << 10;
constexpr uint32_t kFirstBuffer = (kIsBlackhole ? 110 : 104) << 10;
/// What is added to a core's column and row to make its place on the network.
constexpr uint32_t kFirstCore = 18;

struct Ring {
  uint32_t start = 0;
  uint32_t pages = 0;
  uint32_t page_bytes = 0;
  bool is_half = false;
  int block_bits = 0;
  bool exact = false;
  uint32_t pushed = 0;
  uint32_t popped = 0;
};

struct Core {
  std::vector<uint8_t> memory = std::vector<uint8_t>(kScratchpad, 0xff);
  std::map<uint32_t, Ring> rings;
};

struct Thread {
  Core* core = nullptr;
  void (*main)() = nullptr;
  std::vector<uint32_t> arguments;
  std::function<bool()> can_run = [] { return true; };
  std::vector<std::function<void()>> reads;
  std::vector<std::function<void()>> writes;
  std::array<std::array<float, 1024>, 4> registers{};
  std::array<bool, 4> written{};  ///< Of those, since they were released.
  std::string prepared;           ///< What the unpacker and the matrix unit are set up for.
  uint32_t packing = 0;
  bool packer_adds = false;
  /// Each square that was packed, with the number of the `publish` that follows.
  std::map<std::pair<uint32_t, uint32_t>, uint32_t> packed;
  bool done = false;
  ucontext_t context{};
  std::vector<char> stack = std::vector<char>(128 << 10);
};

inline std::map<std::pair<uint32_t, uint32_t>, Core> cores;
inline std::vector<uint8_t> dram;
inline std::map<std::string, void (*)()> kernels;  ///< By the file's name.
inline Thread* self = nullptr;
inline ucontext_t scheduler;

inline std::map<std::string, int64_t> calls;

inline void count(const std::string& call) { ++calls[call]; }

inline void wait_until(std::function<bool()> condition) {
  self->can_run = std::move(condition);
  swapcontext(&self->context, &scheduler);
}

inline uint8_t* local(Core& core, uint32_t address, uint32_t bytes) {
  require(address + bytes <= kScratchpad, "an access outside the scratchpad");
  return core.memory.data() + address;
}

#define MEM_L1_BASE reinterpret_cast<uintptr_t>(model::self->core->memory.data())

inline Ring& ring(uint32_t buffer) {
  require(self->core->rings.contains(buffer), "there is no such circular buffer");
  return self->core->rings[buffer];
}

/// The address of a page, counted from the one that `count` pages lead to. It must not wrap.
inline uint32_t page(uint32_t buffer, uint32_t count, uint32_t index) {
  const Ring& pages = ring(buffer);
  require(count % pages.pages + index < pages.pages, "a page past the end of a circular buffer");
  return pages.start + (count % pages.pages + index) * pages.page_bytes;
}

inline void run(std::vector<Thread>& threads) {
  for (Thread& thread : threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {.ss_sp = thread.stack.data(), .ss_size = thread.stack.size()};
    thread.context.uc_link = &scheduler;
    makecontext(
        &thread.context, [] { self->main(), self->done = true; }, 0);
  }
  for (bool moved = true; moved;) {
    moved = false;
    for (Thread& thread : threads) {
      self = &thread;
      if (thread.done || !thread.can_run()) continue;
      moved = true;
      swapcontext(&scheduler, &thread.context);
    }
  }
  for (const Thread& thread : threads) {
    require(thread.done, "deadlock");
    require(thread.reads.empty() && thread.writes.empty(), "a kernel ends before its transfers");
  }
}

}  // namespace model

template <typename T>
T get_arg_val(int index) {
  return static_cast<T>(model::self->arguments.at(index));
}

inline void cb_reserve_back(uint32_t buffer, uint32_t pages) {
  const model::Ring& ring = model::ring(buffer);
  model::wait_until([&ring, pages] { return ring.pushed - ring.popped + pages <= ring.pages; });
}

inline void cb_wait_front(uint32_t buffer, uint32_t pages) {
  const model::Ring& ring = model::ring(buffer);
  model::wait_until([&ring, pages] { return ring.pushed - ring.popped >= pages; });
}

inline void cb_push_back(uint32_t buffer, uint32_t pages) {
  model::Ring& ring = model::ring(buffer);
  model::require((ring.pushed += pages) - ring.popped <= ring.pages, "a circular buffer overflows");
}

inline void cb_pop_front(uint32_t buffer, uint32_t pages) {
  model::Ring& ring = model::ring(buffer);
  model::require((ring.popped += pages) <= ring.pushed, "a pop from an empty circular buffer");
}
