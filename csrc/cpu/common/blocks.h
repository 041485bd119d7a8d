// Cutting a count into blocks.
#pragma once

#include <algorithm>
#include <type_traits>

#include "core/portable.h"

namespace torchnnx::TORCHNNX_ISA {

// The largest part when `total` is cut into the fewest even parts of at most about `limit`.
inline int64_t even_part(int64_t total, int64_t limit, int64_t multiple = 1) {
  if (total <= limit) return std::max<int64_t>(total, 1);
  const int64_t parts = ceil_div(total, std::max(limit, multiple));
  return std::min(total, round_up(ceil_div(total, parts), multiple));
}

struct Range {
  int64_t first, count;
};

// Takes the last digit off a task's number: which block of `size` items out of `total` it has.
inline Range take_block(int64_t& task, int64_t total, int64_t size) {
  if (total <= size) return {0, total};
  const int64_t blocks = ceil_div(total, size), first = task % blocks * size;
  task /= blocks;
  return {first, std::min(size, total - first)};
}

// One of `parts` ranges of nearly equal size.
inline Range part_of(int64_t total, int64_t parts, int64_t part) {
  const int64_t first = total * part / parts;
  return {first, total * (part + 1) / parts - first};
}

// Calls body(value) with a value from 1 to Most as a constant.
template <int Most, class Body>
TORCHNNX_INLINE void with_constant(int64_t value, Body body) {
  if (Most == 1 || value == Most) return body(std::integral_constant<int, Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(value, body);
}

// Calls body(size, first) on the fewest blocks of nearly equal size, which is a constant.
template <int Most, class Body>
TORCHNNX_INLINE void for_each_block(int64_t total, Body body) {
  const int64_t blocks = ceil_div<int64_t>(total, Most),
                least = blocks > 1 ? total / blocks : total;
  for (int64_t first = 0, left = blocks; left > 0; --left) {
    const int64_t size = least + (total - first > left * least);
    with_constant<Most>(size, [&](auto constant) { body(constant, first); });
    first += size;
  }
}

}  // namespace torchnnx::TORCHNNX_ISA
