// The sizes of this processor's data caches. No sum's order may follow them.
#pragma once

#include "core/portable.h"

namespace torchnnx::cpu {

constexpr int kCacheLine = 64;  // bytes

struct Caches {
  int64_t first, second, last;  // in bytes
};

const Caches& caches();
// Sizes outside the range that the kernels were tuned for count as its nearest end.
void assume_caches(const Caches& sizes);

}  // namespace torchnnx::cpu
