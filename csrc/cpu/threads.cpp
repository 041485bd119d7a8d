#include "cpu/threads.h"

#include <dlfcn.h>

#include <cfenv>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace torchnnx::cpu {
namespace {

// Flushing denormals is a per-thread setting, so a worker has to adopt the caller's.
struct FloatMode {
#ifdef __x86_64__
  unsigned state = _mm_getcsr();
  void apply() const { _mm_setcsr(state); }
#else
  std::fenv_t state;
  FloatMode() { std::fegetenv(&state); }
  void apply() const { std::fesetenv(&state); }
#endif
};

// What `#pragma omp parallel` compiles to in GCC. LLVM's and Intel's runtimes offer it too.
using OpenMpParallel = void (*)(void (*body)(void*), void* state, unsigned threads, unsigned flags);

// The OpenMP runtime that torch has loaded, if any. Linking the compiler's own could add a second
// pool, whose threads would spin against torch's, and some runtimes abort when they meet another.
OpenMpParallel loaded_openmp() {
  static const auto entry = reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  return entry;
}

int openmp_thread() {
  static const auto entry = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_thread_num"));
  return entry();
}

template <class Body>
void fork_join(int threads, Body body) {
  if (const OpenMpParallel openmp = loaded_openmp())
    return openmp([](void* state) { (*static_cast<Body*>(state))(openmp_thread()); }, &body,
                  threads, 0);
  std::vector<std::thread> helpers;
  helpers.reserve(threads - 1);
  try {
    for (int i = 1; i < threads; ++i) helpers.emplace_back(body, i);
  } catch (const std::exception&) {
    // The threads that did start drain the task queue.
  }
  body(0);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace

const char* threading_name() { return loaded_openmp() ? "OpenMP" : "std::thread"; }

void run_on_threads(int threads, void (*work)(void*, int), void* state) {
  if (threads <= 1) return work(state, 0);
  const FloatMode callers_mode;
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  fork_join(threads, [&](int thread) {
    const FloatMode own_mode;
    callers_mode.apply();
    try {
      work(state, thread);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
    own_mode.apply();
  });
  if (failure) std::rethrow_exception(failure);
}

void parallel_copy(const Context& context, void* to, const void* from, int64_t bytes) {
  constexpr int64_t kPart = 1 << 16;
  parallel_for(context, ceil_div(bytes, kPart), bytes / 8.0, [&](int64_t begin, int64_t end) {
    std::copy(static_cast<const char*>(from) + begin * kPart,
              static_cast<const char*>(from) + std::min(end * kPart, bytes),
              static_cast<char*>(to) + begin * kPart);
  });
}

}  // namespace torchnnx::cpu
