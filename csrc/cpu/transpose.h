// Rearranging elements in registers.
#pragma once

#include <algorithm>

#include "cpu/simd.h"

namespace torchnnx::TORCHNNX_ISA {

// Lanes 0, 2, 4, ... of a vector and of another that begins at its last element, so that nothing
// is read past the last element wanted.
struct EveryOther {
  static constexpr int source(int i, int n) { return 2 * i + (2 * i >= n); }
};

// Zip, within each group of `Group` lanes.
template <int Group, int Part>
struct ZipGroups {
  static constexpr int source(int i, int n) {
    return i % 2 * n + i / Group * Group + Part * Group / 2 + i % Group / 2;
  }
};
// The even (0) or odd (1) blocks of `Size` lanes, taken from a and b in turn.
template <int Size, int Part>
struct AlternateBlocks {
  static constexpr int source(int i, int n) {
    return i / Size % 2 * n + i / (2 * Size) * 2 * Size + Part * Size + i % Size;
  }
};

template <int Size, class V, int N>
TORCHNNX_INLINE void swap_blocks(V (&rows)[N]) {
  if constexpr (Size < N) {
    TORCHNNX_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i & Size) continue;
      const V a = rows[i], b = rows[i + Size];
      rows[i] = shuffle<AlternateBlocks<Size, 0>>(a, b);
      rows[i + Size] = shuffle<AlternateBlocks<Size, 1>>(a, b);
    }
    swap_blocks<2 * Size>(rows);
  }
}

// Transposes each square of `Group` rows by `Group` lanes.
template <int Group, class V, int N>
TORCHNNX_INLINE void transpose_groups(V (&rows)[N]) {
  TORCHNNX_UNROLL
  for (int round = 1; round < Group; round *= 2) {
    V zipped[N];
    TORCHNNX_UNROLL
    for (int i = 0; i < N; i += 2) {
      const int first = i / Group * Group + i % Group / 2;
      zipped[i] = shuffle<ZipGroups<Group, 0>>(rows[first], rows[first + Group / 2]);
      zipped[i + 1] = shuffle<ZipGroups<Group, 1>>(rows[first], rows[first + Group / 2]);
    }
    TORCHNNX_UNROLL
    for (int i = 0; i < N; ++i) rows[i] = zipped[i];
  }
}

// Shuffles are cheapest within 16 bytes: transposes blocks of that width, then swaps the blocks.
template <class V, int N>
TORCHNNX_INLINE void transpose(V (&rows)[N]) {
  constexpr int kGroup = std::min<int>(N, 16 / sizeof(Lane<V>));
  transpose_groups<kGroup>(rows);
  swap_blocks<kGroup>(rows);
}

// Lane i is the sum of the lanes of rows[i], added in pairs.
template <class V, int N>
TORCHNNX_INLINE V totals_of(const V (&rows)[N]) {
  if constexpr (N == 1) {
    return rows[0];
  } else {
    V halved[N / 2];
    TORCHNNX_UNROLL
    for (int i = 0; i < N; i += 2)
      halved[i / 2] =
          shuffle<Unzip<0>>(rows[i], rows[i + 1]) + shuffle<Unzip<1>>(rows[i], rows[i + 1]);
    return totals_of(halved);
  }
}

}  // namespace torchnnx::TORCHNNX_ISA
