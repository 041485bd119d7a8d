#include "cpu/caches.h"

#include <unistd.h>

#include <algorithm>

#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

namespace torchnnx::cpu {
namespace {

constexpr int64_t KiB = 1 << 10, MiB = 1 << 20;

// A size is not positive where the system does not know it.
Caches reported() {
#ifdef __APPLE__
  const auto size = [](const char* name) {
    int64_t bytes = 0;
    std::size_t length = sizeof(bytes);
    sysctlbyname(name, &bytes, &length, nullptr, 0);
    return bytes;
  };
  return {size("hw.l1dcachesize"), size("hw.l2cachesize"), size("hw.l3cachesize")};
#elif defined(_SC_LEVEL1_DCACHE_SIZE)
  return {sysconf(_SC_LEVEL1_DCACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE),
          sysconf(_SC_LEVEL3_CACHE_SIZE)};
#else
  return {};
#endif
}

// A server's last level is shared with many other cores, so little more of it can be counted on.
Caches bounded(const Caches& sizes) {
  const auto within = [](int64_t size, int64_t least, int64_t usual, int64_t most) {
    return size > 0 ? std::clamp(size, least, most) : usual;
  };
  return {within(sizes.first, 16 * KiB, 32 * KiB, 128 * KiB),
          within(sizes.second, 256 * KiB, 1 * MiB, 2 * MiB),
          within(sizes.last, 4 * MiB, 32 * MiB, 48 * MiB)};
}

Caches assumed = bounded(reported());

}  // namespace

const Caches& caches() { return assumed; }
void assume_caches(const Caches& sizes) { assumed = bounded(sizes); }

}  // namespace torchnnx::cpu
