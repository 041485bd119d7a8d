#include "cpu/scratch.h"

#include <cstdlib>
#include <new>

#include "cpu/common/tuning.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace torchnnx::cpu {
namespace {

#ifdef TORCHNNX_SANITIZED
constexpr std::size_t kKeptBytes = 0;  // a reused, larger block would hide an overrun
#else
constexpr std::size_t kKeptBytes = tuning::threads::kKeptScratchBytes;
#endif

struct Pool {
  Block blocks[16];
  std::size_t bytes = 0;

  ~Pool() {
    for (const Block& block : blocks) std::free(block.data);
  }
};

// Not inlined: the compiler would look the thread's address up again at every use.
__attribute__((noinline)) Pool& this_threads_pool() {
  thread_local Pool pool;
  return pool;
}

}  // namespace

Block acquire_block(int64_t count, std::size_t element_bytes) {
  std::size_t bytes;
  if (count < 0 || __builtin_mul_overflow(count, element_bytes, &bytes)) throw std::bad_alloc();
  if (bytes == 0) return {};
  Pool& pool = this_threads_pool();
  Block* best = nullptr;
  for (Block& block : pool.blocks)
    if (block.bytes >= bytes && (!best || block.bytes < best->bytes)) best = &block;
  Block result{nullptr, bytes};
  if (best) {
    result = *best;
    pool.bytes -= best->bytes;
    *best = {};
  } else if (posix_memalign(&result.data, kCacheLine, bytes) == 0) {
    expect_full_write(result.data, bytes);
  } else {
    throw std::bad_alloc();
  }
  return result;
}

void release_block(Block released) noexcept {
  if (!released.data) return;
  Pool& pool = this_threads_pool();
  Block* smallest = pool.blocks;
  for (Block& block : pool.blocks)
    if (block.bytes < smallest->bytes) smallest = &block;
  const std::size_t kept = pool.bytes - smallest->bytes + released.bytes;
  if (released.bytes > smallest->bytes && kept <= kKeptBytes) {
    std::free(smallest->data);
    *smallest = released;
    pool.bytes = kept;
  } else {
    std::free(released.data);
  }
}

void expect_full_write([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  // Faulting in 4 KiB pages takes several times as long as filling them.
  constexpr std::uintptr_t kLargePage = 2 << 20;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t begin = round_up(address, kLargePage);
  const std::uintptr_t end = (address + bytes) / kLargePage * kLargePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace torchnnx::cpu
