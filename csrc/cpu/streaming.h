// Loads that run ahead of the work, and stores that bypass the caches. An ordinary store first
// reads its line from memory, which is a third of an activation's traffic.
#pragma once

#include "cpu/common/tuning.h"
#include "cpu/simd.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace torchnnx::TORCHNNX_ISA {

// The address need not be valid.
TORCHNNX_INLINE void prefetch(const void* from, int64_t bytes_ahead) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(from) + bytes_ahead));
}

inline bool worth_streaming(const void* result, int64_t bytes) {
  return bytes >= tuning::streaming::least_bytes() &&
         reinterpret_cast<std::uintptr_t>(result) % kVectorBytes == 0;
}

// `to` is aligned to a vector.
template <class T, class V>
TORCHNNX_INLINE void stream(T* to, V value) {
  if constexpr (is_half_type<T>) return stream(&to->bits, detail::narrow<kWidth<V>>(value, T{}));
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64)
    return _mm512_stream_si512(reinterpret_cast<__m512i*>(to), bit_cast<__m512i>(value));
#endif
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32)
    return _mm256_stream_si256(reinterpret_cast<__m256i*>(to), bit_cast<__m256i>(value));
#endif
#ifdef __x86_64__
  if constexpr (sizeof(V) == 16)
    return _mm_stream_si128(reinterpret_cast<__m128i*>(to), bit_cast<__m128i>(value));
#endif
  store(to, value);
}

// Makes this thread's streamed stores visible to the others.
inline void finish_streaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace torchnnx::TORCHNNX_ISA
