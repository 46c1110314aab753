#include "runtime/thread_pool.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>

namespace smalti {
namespace {

bool visits_each_once(int64_t count) {
  std::vector<int> visits(count);
  parallel_for(count, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) ++visits[i];
  });
  return std::count(visits.begin(), visits.end(), 1) == count;
}

/// Each piece waits for the other to start, so one thread alone would never finish.
void meet_another_thread() {
  std::atomic<int64_t> started{0};
  parallel_for(2, [&](int64_t begin, int64_t end) {
    started += end - begin;
    while (started < 2) std::this_thread::yield();
  });
}

TEST(ThreadPool, VisitsEachIndexOnceForSeveralCallers) {
  std::vector<std::thread> callers(3);
  for (std::thread& caller : callers) {
    caller = std::thread([] {
      for (int count = 0; count < 2000; ++count) ASSERT_TRUE(visits_each_once(count));
    });
  }
  for (std::thread& caller : callers) caller.join();
}

TEST(ThreadPool, TellsAPieceWhetherItsThreadLastEndedInItsRow) {
  static thread_local std::pair<int, int64_t> last{0, 0};  // A call, and a row of it.
  int call = 0;
  std::atomic<int> resumed{0};
  for (const int64_t length : {1, 3, 64, 5000}) {
    for (int64_t rows = 1; rows < 40; ++rows) {
      ++call;
      std::vector<int> visits(rows * length);
      parallel_rows(rows * length, length, [&](int64_t begin, int64_t end, bool resumes) {
        EXPECT_EQ(resumes, last == std::pair(call, begin / length));
        last = {call, (end - 1) / length};
        resumed += resumes ? 1 : 0;
        for (int64_t i = begin; i < end; ++i) ++visits[i];
      });
      ASSERT_EQ(std::ranges::count(visits, 1), rows * length);
    }
  }
  EXPECT_GT(resumed, 0);
}

TEST(ThreadPool, TakesOverTheRowOfAThreadThatIsHeldUp) {
  constexpr int64_t kCount = 20;
  std::atomic<int64_t> done{0};
  parallel_rows(kCount, kCount, [&](int64_t begin, int64_t end, bool /*resumes*/) {
    done += end - begin;
    while (begin == 0 && done < kCount) std::this_thread::yield();
  });
  EXPECT_EQ(done, kCount);
}

TEST(ThreadPool, PassesOnAnExceptionAndKeepsWorking) {
  const auto fail_late = [](int64_t /*begin*/, int64_t end) {
    if (end > 900) throw std::domain_error("late");
  };
  EXPECT_THROW(parallel_for(1000, fail_late), std::domain_error);
  EXPECT_TRUE(visits_each_once(1000));
}

TEST(ThreadPool, HasWorkersAfterAFork) {
#if defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "ThreadSanitizer allows no new threads in a forked child";
#elif defined(__has_feature)
#if __has_feature(thread_sanitizer)
  GTEST_SKIP() << "ThreadSanitizer allows no new threads in a forked child";
#endif
#endif
  meet_another_thread();
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    meet_another_thread();
    _exit(visits_each_once(1000) ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace smalti
