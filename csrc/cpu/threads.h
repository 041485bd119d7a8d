// Spreading independent tasks over threads. Which thread runs a task never affects its result.
#pragma once

#include <algorithm>
#include <atomic>

#include "core/context.h"
#include "cpu/common/tuning.h"

namespace torchnnx::cpu {

const char* threading_name();

// Runs work(state, thread) on up to `threads` threads, the caller among them, under the caller's
// floating-point mode. An exception from any of them is rethrown once all have finished.
void run_on_threads(int threads, void (*work)(void*, int), void* state);

// How many threads are worth waking for a job of roughly `cycles` in `tasks` parts.
inline int useful_threads(const Context& context, int64_t tasks, double cycles) {
  const double most = std::min<double>(context.threads, cycles / tuning::threads::kCyclesPerThread);
  return static_cast<int>(std::max<int64_t>(1, std::min(tasks, static_cast<int64_t>(most))));
}

// The numbers below `count`, cut into a stretch for each thread.
struct Stretches {
  static constexpr int kMost = 64;  // further threads share them
  struct alignas(64) Stretch {
    std::atomic<int64_t> begin;
    int64_t end;
  };

  Stretches(int64_t tasks, int threads)
      : count(std::min(threads, kMost)), shares(threads > 1 ? 2 * ceil_div(threads, kMost) : 1) {
    for (int i = 0; i < count; ++i) {
      all[i].begin.store(tasks * i / count, std::memory_order_relaxed);
      all[i].end = tasks * (i + 1) / count;
    }
  }

  int count;
  int64_t shares;  // of what is left, one of which is taken at a time
  Stretch all[kMost];
};

// One thread's tasks. It begins with its own stretch, whose data the op before has probably left in
// its caches. It then helps with the others, so that a slow thread does not hold up the rest.
class TaskQueue {
 public:
  TaskQueue(Stretches& stretches, int thread) : stretches_(stretches), home_(thread) {}

  bool next(int64_t& begin, int64_t& end) {
    for (; finished_ < stretches_.count; ++finished_) {
      Stretches::Stretch& stretch = stretches_.all[(home_ + finished_) % stretches_.count];
      for (begin = stretch.begin.load(std::memory_order_relaxed); begin < stretch.end;) {
        end = begin + ceil_div(stretch.end - begin, stretches_.shares);
        if (stretch.begin.compare_exchange_weak(begin, end, std::memory_order_relaxed)) return true;
      }
    }
    return false;
  }

  template <class Body>
  void for_each(Body&& body) {
    for (int64_t begin, end; next(begin, end);)
      for (int64_t task = begin; task < end; ++task) body(task);
  }

 private:
  Stretches& stretches_;
  int home_, finished_ = 0;
};

// Calls worker(queue) once per thread: for tasks that share scratch memory or other set-up.
template <class Worker>
void parallel(const Context& context, int64_t tasks, double cycles, Worker&& worker) {
  if (tasks <= 0) return;
  const int threads = useful_threads(context, tasks, cycles);
  Stretches stretches(tasks, threads);
  auto work = [&](int thread) {
    TaskQueue queue(stretches, thread);
    worker(queue);
  };
  run_on_threads(
      threads, [](void* state, int thread) { (*static_cast<decltype(work)*>(state))(thread); },
      &work);
}

// Calls body(begin, end) on ranges that together cover [0, tasks).
template <class Body>
void parallel_for(const Context& context, int64_t tasks, double cycles, Body&& body) {
  parallel(context, tasks, cycles, [&](TaskQueue& queue) {
    for (int64_t begin, end; queue.next(begin, end);) body(begin, end);
  });
}

void parallel_copy(const Context& context, void* to, const void* from, int64_t bytes);

}  // namespace torchnnx::cpu
