// The vector type that every CPU kernel is written over: GCC and Clang vector extensions, so the
// usual operators, comparisons and `mask ? a : b` all work lane by lane.
#pragma once

#include <utility>

#include "core/dtype.h"

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define TORCHNNX_UNROLL _Pragma("GCC unroll 32")
#define TORCHNNX_INLINED __attribute__((always_inline))  // for a lambda

namespace torchnnx::TORCHNNX_ISA {

constexpr int kVectorBytes = TORCHNNX_VECTOR_BYTES;
constexpr int kRegisters = TORCHNNX_REGISTERS;

template <int N, class Body>
TORCHNNX_INLINE void unroll(Body body) {
  TORCHNNX_UNROLL
  for (int i = 0; i < N; ++i) body(i);
}

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kLanes<T>>
using Vec = typename VectorOf<T, N>::type;

template <class V>
using Lane = std::remove_cv_t<std::remove_reference_t<decltype(std::declval<V>()[0])>>;
template <class V>
constexpr int kWidth = sizeof(V) / sizeof(Lane<V>);
// What comparing two V gives: signed integers of the lanes' size, all ones where true.
template <class V>
using Mask = decltype(V{} < V{});

template <class V, class T>
TORCHNNX_INLINE V splat(T value) {
  return static_cast<Lane<V>>(value) - V{};  // x - 0 is x even for -0, so it compiles to nothing
}

template <class To, class From>
TORCHNNX_INLINE To convert(From from) {
  return __builtin_convertvector(from, To);
}

// 0, 1, 2, ...
template <class V>
TORCHNNX_INLINE V iota() {
  V result{};
  TORCHNNX_UNROLL
  for (int i = 0; i < kWidth<V>; ++i) result[i] = static_cast<Lane<V>>(i);
  return result;
}

// Whether a comparison holds in some lane.
template <class M>
TORCHNNX_INLINE bool any(M mask) {
#ifdef __AVX512F__
  if constexpr (sizeof(M) == 64) return _mm512_movepi32_mask(bit_cast<__m512i>(mask));
#endif
#ifdef __AVX2__
  if constexpr (sizeof(M) == 32) return _mm256_movemask_ps(bit_cast<__m256>(mask));
#endif
  const auto words = bit_cast<Vec<std::uint64_t, sizeof(M) / 8>>(mask);
  std::uint64_t merged = 0;
  TORCHNNX_UNROLL
  for (int i = 0; i < int{sizeof(M) / 8}; ++i) merged |= words[i];
  return merged;
}

// a * b + c, in one rounding where the instruction set has that.
template <class V>
TORCHNNX_INLINE V fma(V a, V b, V c) {
  [[maybe_unused]] constexpr bool single = std::is_same_v<Lane<V>, float>;
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64 && single) return _mm512_fmadd_ps(a, b, c);
  if constexpr (sizeof(V) == 64 && !single) return _mm512_fmadd_pd(a, b, c);
#endif
#ifdef __FMA__
  if constexpr (sizeof(V) == 32 && single) return _mm256_fmadd_ps(a, b, c);
  if constexpr (sizeof(V) == 32 && !single) return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  if constexpr (sizeof(V) == 16 && single) return vfmaq_f32(c, a, b);
  if constexpr (sizeof(V) == 16 && !single) return vfmaq_f64(c, a, b);
#endif
#if defined(__FMA__) || defined(__aarch64__)
  for (int i = 0; i < kWidth<V>; ++i)
    c[i] = single ? __builtin_fmaf(a[i], b[i], c[i]) : __builtin_fma(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

// Lane i of the result is lane Pattern::source(i, width) of a followed by b.
template <class Pattern, class V, std::size_t... I>
TORCHNNX_INLINE V shuffle(V a, V b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(I, sizeof...(I))...);
#else
  return __builtin_shuffle(a, b, Mask<V>{Pattern::source(I, sizeof...(I))...});
#endif
}
template <class Pattern, class V>
TORCHNNX_INLINE V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_index_sequence<kWidth<V>>());
}

// The lanes of a, then those of b.
template <class V>
TORCHNNX_INLINE Vec<Lane<V>, 2 * kWidth<V>> join(V a, V b) {
  using Joined = Vec<Lane<V>, 2 * kWidth<V>>;
#ifdef __AVX2__
  if constexpr (sizeof(V) == 16)
    return bit_cast<Joined>(_mm256_set_m128(bit_cast<__m128>(b), bit_cast<__m128>(a)));
#endif
  const V halves[] = {a, b};
  Joined joined;
  memcpy(&joined, halves, sizeof(joined));
  return joined;
}

// The even (0) or odd (1) lanes.
template <int Parity>
struct Unzip {
  static constexpr int source(int i, int) { return 2 * i + Parity; }
};
// The first (0) or second (1) half of a0, b0, a1, b1, ...
template <int Part>
struct Zip {
  static constexpr int source(int i, int n) { return i % 2 * n + Part * n / 2 + i / 2; }
};

namespace detail {

template <int N>
TORCHNNX_INLINE Vec<float, N> widen(Vec<std::uint16_t, N> bits, BFloat16) {
  using Wide = Vec<std::uint32_t, N>;
  Wide wide = convert<Wide>(bits);
  // GCC would widen a half of the lanes at a time.
#ifdef __AVX512F__
  if constexpr (N == 16)
    wide = bit_cast<Wide>(_mm512_maskz_cvtepu16_epi32(0xffff, bit_cast<__m256i>(bits)));
#endif
#ifdef __AVX2__
  if constexpr (N == 8) wide = bit_cast<Wide>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(bits)));
#endif
  return bit_cast<Vec<float, N>>(wide << 16);
}

template <int N>
TORCHNNX_INLINE Vec<std::uint16_t, N> narrow(Vec<float, N> value, BFloat16) {
  using Bits = Vec<std::uint32_t, N>;
  const Bits all = bit_cast<Bits>(value);
  const Bits rounded = (all + 0x7fff + (all >> 16 & 1)) >> 16;
  const Bits result = value != value ? splat<Bits>(0x7fc0) : rounded;
#ifdef __AVX2__
  if constexpr (N == 8) {
    const __m256i lanes = bit_cast<__m256i>(result);
    return bit_cast<Vec<std::uint16_t, N>>(
        _mm_packus_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1)));
  }
#endif
  return convert<Vec<std::uint16_t, N>>(result);
}

template <int N>
TORCHNNX_INLINE Vec<float, N> widen(Vec<std::uint16_t, N> bits, Half) {
  using V = Vec<float, N>;
#ifdef __AVX512F__
  if constexpr (N == 16) return _mm512_maskz_cvtph_ps(0xffff, bit_cast<__m256i>(bits));
#endif
#ifdef __F16C__
  if constexpr (N == 8) return _mm256_cvtph_ps(bit_cast<__m128i>(bits));
  if constexpr (N == 4) return _mm_cvtph_ps(_mm_cvtsi64_si128(bit_cast<long long>(bits)));
#elif defined(__aarch64__)
  if constexpr (N == 4) return vcvt_f32_f16(bit_cast<float16x4_t>(bits));
#endif
  using Bits = Vec<std::int32_t, N>;
  const Bits all = convert<Bits>(bits), magnitude = all & 0x7fff;
  const Bits normal = (magnitude << 13) + 0x38000000 + ((magnitude >= 0x7c00) & 0x38000000);
  const V value = magnitude < 0x400 ? convert<V>(magnitude) * 0x1p-24f : bit_cast<V>(normal);
  return all >= 0x8000 ? -value : value;
}

template <int N>
TORCHNNX_INLINE Vec<std::uint16_t, N> narrow(Vec<float, N> value, Half) {
  using Result = Vec<std::uint16_t, N>;
#ifdef __AVX512F__
  if constexpr (N == 16) return bit_cast<Result>(_mm512_maskz_cvtps_ph(0xffff, value, 0));
#endif
#ifdef __F16C__
  if constexpr (N == 8) return bit_cast<Result>(_mm256_cvtps_ph(value, 0));
  if constexpr (N == 4) return bit_cast<Result>(_mm_cvtsi128_si64(_mm_cvtps_ph(value, 0)));
#elif defined(__aarch64__)
  if constexpr (N == 4) return bit_cast<Result>(vcvt_f16_f32(value));
#endif
  using Bits = Vec<std::uint32_t, N>;
  const Bits all = bit_cast<Bits>(value), magnitude = all & 0x7fffffff;
  const Bits special = magnitude > 0x7f800000 ? splat<Bits>(0x7e00) : splat<Bits>(0x7c00);
  const Bits subnormal = bit_cast<Bits>(bit_cast<Vec<float, N>>(magnitude) + 0.5f) - 0x3f000000;
  const Bits normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Bits result = magnitude >= 0x47800000  ? special
                      : magnitude < 0x38800000 ? subnormal
                                               : normal;
  return convert<Result>(result | (all >> 16 & 0x8000));
}

// A vector at any address of its lanes. Unlike memcpy, a store through it cannot alias pointers.
template <class T, int N>
struct UnalignedOf {
  typedef T type __attribute__((vector_size(N * sizeof(T)), aligned(alignof(T))));
};

#ifdef __AVX512F__
using Widest = __m512;
TORCHNNX_INLINE Widest load_words(const float* from, int count) {
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1 << count) - 1), from);
}
TORCHNNX_INLINE void store_words(float* to, Widest value, int count) {
  _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1 << count) - 1), value);
}
#elif defined(__AVX2__)
using Widest = __m256;
TORCHNNX_INLINE Widest load_words(const float* from, int count) {
  return _mm256_maskload_ps(from, bit_cast<__m256i>(iota<Vec<int, 8>>() < count));
}
TORCHNNX_INLINE void store_words(float* to, Widest value, int count) {
  _mm256_maskstore_ps(to, bit_cast<__m256i>(iota<Vec<int, 8>>() < count), value);
}
#endif

// Whether an access can leave lanes out. AddressSanitizer would not see such an access.
template <class T, int N>
#if defined(__AVX2__) && !defined(TORCHNNX_SANITIZED)
constexpr bool kCanMask = std::is_floating_point_v<T> && N * sizeof(T) == sizeof(Widest);
#else
constexpr bool kCanMask = false;
#endif

}  // namespace detail

// Loads and stores need no alignment beyond the element's. Half types become float on the way.
template <class T, int N = kLanes<Accumulator<T>>>
TORCHNNX_INLINE Vec<Accumulator<T>, N> load(const T* from) {
  if constexpr (is_half_type<T>)
    return detail::widen<N>(load<std::uint16_t, N>(&from->bits), T{});
  else
    return *reinterpret_cast<const typename detail::UnalignedOf<T, N>::type*>(from);
}

template <class T, class V>
TORCHNNX_INLINE void store(T* to, V value) {
  if constexpr (is_half_type<T>)
    store(&to->bits, detail::narrow<kWidth<V>>(value, T{}));
  else
    *reinterpret_cast<typename detail::UnalignedOf<T, kWidth<V>>::type*>(to) = value;
}

// The first `count` lanes only; the others load as zero.
template <class T, int N = kLanes<Accumulator<T>>>
TORCHNNX_INLINE Vec<Accumulator<T>, N> load_first(const T* from, int64_t count) {
#ifdef __AVX2__
  if constexpr (detail::kCanMask<T, N>)
    return bit_cast<Vec<T, N>>(
        detail::load_words(reinterpret_cast<const float*>(from), count * sizeof(T) / 4));
#endif
  T lanes[N] = {};
  memcpy(lanes, from, count * sizeof(T));
  return load<T, N>(lanes);
}

template <class T, class V>
TORCHNNX_INLINE void store_first(T* to, V value, int64_t count) {
#ifdef __AVX2__
  if constexpr (detail::kCanMask<T, kWidth<V>>)
    return detail::store_words(reinterpret_cast<float*>(to), bit_cast<detail::Widest>(value),
                               count * sizeof(T) / 4);
#endif
  T lanes[kWidth<V>];
  store(lanes, value);
  memcpy(to, lanes, count * sizeof(T));
}

}  // namespace torchnnx::TORCHNNX_ISA
