#include "runtime/thread_pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <chrono>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <memory>
#include <system_error>
#include <thread>
#include <vector>

#include "ir/error.h"

namespace smalti {
namespace {

/// A number that threads wait on. A waiter spins, and yields now and then, before it sleeps, since
/// calls tend to come in runs and waking a sleeping thread takes longer than a small kernel.
class alignas(64) Signal {
 public:
  std::atomic<uint32_t> value{0};

  void wait_while(uint32_t old) {
    constexpr std::chrono::microseconds kAwake{2000};
    constexpr int kPauses = 256;
    const auto end = std::chrono::steady_clock::now() + kAwake;
    // Only a pause leaves the core to a thread that shares it, so the rest is done seldom.
    do {
      for (int i = 0; i < kPauses; ++i) {
        if (value != old) return;
        relax();
      }
      std::this_thread::yield();
    } while (std::chrono::steady_clock::now() < end);
    while (value == old) {
      ++sleepers_;
      syscall(SYS_futex, &value, FUTEX_WAIT_PRIVATE, old, nullptr);
      --sleepers_;
    }
  }

  void wake(int64_t threads) {
    if (sleepers_ == 0) return;
    syscall(SYS_futex, &value, FUTEX_WAKE_PRIVATE, std::min<int64_t>(threads, INT_MAX));
  }

 private:
  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
  }

  std::atomic<int> sleepers_{0};
};

/// Threads that write to one cache line wait for each other.
struct alignas(64) Claim {
  std::atomic<bool> is_made{false};
};

class Job {
 public:
  Job(int64_t count, const std::function<void(int64_t, int64_t)>& body)
      : count_(count), body_(body), claims_(count <= 4 * thread_count() ? count : 0) {}

  void work(int thread, int threads) {
    claims_.empty() ? take_ranges() : take_pieces(thread, threads);
  }

  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  /// Of a few pieces, a thread first takes those of its own number, whose data its caches may hold
  /// from the last call. Then it takes what others have not begun.
  void take_pieces(int thread, int threads) {
    const auto take = [&](int64_t piece) {
      std::atomic<bool>& is_made = claims_[piece].is_made;
      if (!failed_ && !is_made && !is_made.exchange(true)) run(piece, piece + 1);
    };
    for (int64_t piece = thread; piece < count_; piece += threads) take(piece);
    for (int64_t piece = 0; piece < count_; ++piece) take(piece);
  }

  /// Ranges shrink as the work runs out, so that threads finish together.
  void take_ranges() {
    const int64_t shares = int64_t{8} * thread_count();
    int64_t begin = next_;
    while (begin < count_) {
      const int64_t end = begin + std::max<int64_t>(1, (count_ - begin) / shares);
      if (!next_.compare_exchange_weak(begin, end)) continue;
      run(begin, end);
      begin = next_;
    }
  }

  void run(int64_t begin, int64_t end) {
    try {
      body_(begin, end);
    } catch (...) {
      next_ = count_;
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  int64_t count_;
  const std::function<void(int64_t, int64_t)>& body_;
  std::vector<Claim> claims_;
  std::atomic<bool> failed_{false};
  alignas(64) std::atomic<int64_t> next_{0};
  std::exception_ptr failure_;
};

/// Never destroyed: its threads end with the process.
class Pool {
 public:
  /// False, with nothing done, if another caller has the pool.
  bool run(Job& job, int64_t pieces) {
    if (taken_.exchange(true)) return false;
    start_workers();
    job_ = &job;
    ++posted_.value;
    posted_.wake(pieces - 1);
    job.work(0, threads_);
    // A worker that comes later finds no job, so only those already inside are waited for.
    job_ = nullptr;
    for (Signal& inside : inside_) inside.wait_while(1);
    taken_ = false;
    return true;
  }

 private:
  void start_workers() {
    for (; threads_ < thread_count(); ++threads_) {
      try {
        std::thread([this, number = threads_] { serve(number); }).detach();
      } catch (const std::system_error&) {
        return;  // The system allows no more now; those that started do the work.
      }
    }
  }

  [[noreturn]] void serve(int number) {
    for (uint32_t seen = 0;;) {
      posted_.wait_while(seen);
      seen = posted_.value;
      Signal& inside = inside_[number];
      inside.value = 1;
      if (Job* job = job_) job->work(number, threads_);
      inside.value = 0;
      inside.wake(1);
    }
  }

  Signal posted_;
  std::vector<Signal> inside_ = std::vector<Signal>(thread_count());
  std::atomic<Job*> job_{nullptr};
  std::atomic<bool> taken_{false};
  int threads_ = 1;
};

Pool& pool() {
  // A forked child has none of the threads, so it starts afresh.
  static Pool* current = [] {
    pthread_atfork(nullptr, nullptr, [] { new (&pool()) Pool; });
    return new Pool;
  }();
  return *current;
}

}  // namespace

int thread_count() {
  static const int count = [] {
    constexpr int kMost = 4096;
    const char* setting = std::getenv("SMALTI_NUM_THREADS");
    const std::string_view text = setting == nullptr ? "" : setting;
    if (text.empty()) return default_thread_count();
    int value = 0;
    const char* end = text.data() + text.size();
    if (std::from_chars(text.data(), end, value).ptr != end || value < 1 || value > kMost) {
      throw Error("SMALTI_NUM_THREADS is '" + std::string(text) +
                  "'. Set it to a number from 1 to " + std::to_string(kMost) + ".");
    }
    return value;
  }();
  return count;
}

char* scratch_memory(int64_t bytes) {
  // On small pages a tile's lines fall unevenly on the sets of the second cache.
  constexpr int64_t kHugePage = 2 << 20;
  thread_local std::unique_ptr<char, decltype(&std::free)> memory(nullptr, &std::free);
  thread_local int64_t size = 0;
  if (bytes <= size) return memory.get();
  const int64_t alignment = bytes > kHugePage / 16 ? kHugePage : 64;
  const int64_t wanted = (bytes + alignment - 1) / alignment * alignment;
  char* fresh = static_cast<char*>(std::aligned_alloc(alignment, wanted));
  if (fresh == nullptr)
    throw Error("there is no memory for " + std::to_string(bytes) + " bytes of tiles");
  if (alignment == kHugePage) madvise(fresh, wanted, MADV_HUGEPAGE);
  std::memset(fresh, 0, wanted);
  memory.reset(fresh);
  size = wanted;
  return fresh;
}

void parallel_for(int64_t count, const std::function<void(int64_t, int64_t)>& body) {
  if (count <= 0) return;
  if (thread_count() > 1 && count > 1) {
    Job job(count, body);
    if (pool().run(job, count)) return job.rethrow();
  }
  body(0, count);
}

}  // namespace smalti
