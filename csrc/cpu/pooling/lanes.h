// The types that pooling computes in, and the steps between them and the stored ones.
#pragma once

#include "cpu/simd.h"

namespace torchnnx::TORCHNNX_ISA::pooling {

// The narrower integers are compared as floats that hold them exactly, so they share those kernels.
template <class T>
using Computed = std::conditional_t<sizeof(T) <= 2, float,
                                    std::conditional_t<std::is_same_v<T, std::int32_t>, double, T>>;

// Tap numbers, one for each lane of a Vec<A>.
template <class A>
using Numbers = Mask<Vec<A>>;

// Whether comparisons give bits that any instruction can select by, and not whole lanes.
#ifdef __AVX512F__
constexpr bool kMaskRegisters = true;
#else
constexpr bool kMaskRegisters = false;
#endif

// `mask ? a : b` for a mask of whole lanes, which the compiler would otherwise compare with 0
// first.
template <class M, class V>
TORCHNNX_INLINE V blend(M mask, V a, V b) {
  if constexpr (kMaskRegisters) return mask ? a : b;
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32)
    return bit_cast<V>(
        _mm256_blendv_ps(bit_cast<__m256>(b), bit_cast<__m256>(a), bit_cast<__m256>(mask)));
#endif
  return bit_cast<V>((mask & bit_cast<M>(a)) | (~mask & bit_cast<M>(b)));
}

// blend(mask, a, 0).
template <class M, class V>
TORCHNNX_INLINE V only_where(M mask, V a) {
  if constexpr (kMaskRegisters) return mask ? a : V{};
  return bit_cast<V>(mask & bit_cast<M>(a));
}

// GCC widens and narrows bytes lane by lane or in many steps, hence the intrinsics.
template <class A, class W>
TORCHNNX_INLINE Numbers<A> load_winners(const W* from) {
  using Result = Numbers<A>;
#ifdef __AVX2__
  if constexpr (sizeof(W) == 1) {
    __m128i bytes{};
    if constexpr (kLanes<A> == 4) bytes = _mm_loadu_si32(from);
    if constexpr (kLanes<A> == 8) bytes = _mm_loadu_si64(from);
    if constexpr (kLanes<A> == 16) memcpy(&bytes, from, 16);
    if constexpr (kVectorBytes == 32)
      return bit_cast<Result>(sizeof(A) == 4 ? _mm256_cvtepu8_epi32(bytes)
                                             : _mm256_cvtepu8_epi64(bytes));
#ifdef __AVX512F__
    return bit_cast<Result>(sizeof(A) == 4 ? _mm512_maskz_cvtepu8_epi32(0xffff, bytes)
                                           : _mm512_maskz_cvtepu8_epi64(0xff, bytes));
#endif
  }
#endif
  return convert<Result>(load<W, kLanes<A>>(from));
}

template <class A, class W>
TORCHNNX_INLINE void store_winners(W* to, Numbers<A> numbers) {
#ifdef __AVX512F__
  if constexpr (sizeof(W) == 1) {
    const __m512i all = bit_cast<__m512i>(numbers);
    const __m128i bytes = sizeof(A) == 4 ? _mm512_maskz_cvtepi32_epi8(0xffff, all)
                                         : _mm512_maskz_cvtepi64_epi8(0xff, all);
    return void(memcpy(to, &bytes, kLanes<A>));
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(W) == 1 && kVectorBytes == 32) {
    const __m256i low_bytes = _mm256_shuffle_epi8(
        bit_cast<__m256i>(numbers), _mm256_set1_epi32(sizeof(A) == 4 ? 0x0c080400 : 0x0800));
    const __m128i low = _mm256_castsi256_si128(low_bytes);
    const __m128i high = _mm256_extracti128_si256(low_bytes, 1);
    const __m128i bytes =
        sizeof(A) == 4 ? _mm_unpacklo_epi32(low, high) : _mm_unpacklo_epi16(low, high);
    return void(memcpy(to, &bytes, kLanes<A>));
  }
#endif
  store(to, convert<Vec<W, kLanes<A>>>(numbers));
}

}  // namespace torchnnx::TORCHNNX_ISA::pooling
