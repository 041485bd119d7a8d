// Spreading independent tasks over threads. Which thread runs a task never affects its result.
#pragma once

#include <algorithm>
#include <atomic>

#include "core/context.h"
#include "cpu/common/tuning.h"

namespace torchnnx::cpu {

const char* threading_name();

// Runs work(state) on up to `threads` threads, the caller among them, under the caller's
// floating-point mode. An exception from any of them is rethrown once all have finished.
void run_on_threads(int threads, void (*work)(void*), void* state);

// How many threads are worth waking for a job of roughly `cycles` in `tasks` parts.
inline int useful_threads(const Context& context, int64_t tasks, double cycles) {
  const double most = std::min<double>(context.threads, cycles / tuning::threads::kCyclesPerThread);
  return static_cast<int>(std::max<int64_t>(1, std::min(tasks, static_cast<int64_t>(most))));
}

// Hands out the numbers below `count`, each once. Neighbours go to the same thread while much is
// left, and single tasks near the end, so that a slow thread does not hold up the rest.
class TaskQueue {
 public:
  TaskQueue(int64_t count, int threads) : count_(count), shares_(threads > 1 ? 2 * threads : 1) {}

  bool next(int64_t& begin, int64_t& end) {
    begin = taken_.load(std::memory_order_relaxed);
    do {
      if (begin >= count_) return false;
      end = begin + ceil_div(count_ - begin, shares_);
    } while (!taken_.compare_exchange_weak(begin, end, std::memory_order_relaxed));
    return true;
  }

  template <class Body>
  void for_each(Body&& body) {
    for (int64_t begin, end; next(begin, end);)
      for (int64_t task = begin; task < end; ++task) body(task);
  }

 private:
  std::atomic<int64_t> taken_{0};
  int64_t count_, shares_;
};

// Calls worker(queue) once per thread: for tasks that share scratch memory or other set-up.
template <class Worker>
void parallel(const Context& context, int64_t tasks, double cycles, Worker&& worker) {
  if (tasks <= 0) return;
  const int threads = useful_threads(context, tasks, cycles);
  TaskQueue queue(tasks, threads);
  auto work = [&] { worker(queue); };
  run_on_threads(threads, [](void* state) { (*static_cast<decltype(work)*>(state))(); }, &work);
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
