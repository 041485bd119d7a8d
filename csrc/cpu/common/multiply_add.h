// One step of a product's sum: a term to a lane, or a pair of bfloat16 terms.
#pragma once

#include "cpu/simd.h"

namespace torchnnx::TORCHNNX_ISA {

constexpr bool kHasPairs = kVectorBytes == 64;  // if the context says that the processor has them

#ifdef __AVX512F__
template <class V>
TORCHNNX_INLINE V add_pairs(V a, V b, V sum) {
  // Not an intrinsic, which would need a second build of every kernel.
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#else
// That instruction for the test-only variant: the high term first, and no subnormal numbers.
template <class V>
__attribute__((noinline)) V add_pairs(V a, V b, V sum) {
  const auto flushed = [](std::uint32_t bits) {
    return bit_cast<float>(bits & 0x7f800000 ? bits : bits & 0x80000000);
  };
  for (int i = 0; i < kWidth<V>; ++i) {
    auto total = bit_cast<std::uint32_t>(float{sum[i]});
    for (const int shift : {0, 16}) {
      const auto term = [&](float word) {
        return flushed(bit_cast<std::uint32_t>(word) << shift & 0xffff0000);
      };
      total = bit_cast<std::uint32_t>(__builtin_fmaf(term(a[i]), term(b[i]), flushed(total)));
    }
    sum[i] = flushed(total);
  }
  return sum;
}
#endif

template <bool kPairs, class V>
TORCHNNX_INLINE V multiply_add(V a, V b, V sum) {
  if constexpr (kPairs && kHasPairs && std::is_same_v<Lane<V>, float>)
    return add_pairs(a, b, sum);
  else
    return fma(a, b, sum);
}

}  // namespace torchnnx::TORCHNNX_ISA
