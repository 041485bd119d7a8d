// Element types, and the step from a run-time dtype to a C++ type.
#pragma once

#include <stdexcept>
#include <type_traits>

#include "core/portable.h"

namespace torchnnx {

enum class DType { float64, float32, float16, bfloat16, boolean, uint8, int8, int16, int32, int64 };

constexpr bool is_floating(DType dtype) { return dtype <= DType::bfloat16; }

// The type that sums are taken in.
constexpr DType accumulator_of(DType dtype) {
  return dtype == DType::float64 ? dtype : DType::float32;
}

constexpr int64_t size_of(DType dtype) {
  constexpr int64_t sizes[] = {8, 4, 2, 2, 1, 1, 1, 2, 4, 8};
  return sizes[static_cast<int>(dtype)];
}

// The half types are storage only. Conversion to them rounds to nearest, ties to even.
struct Half {
  std::uint16_t bits;

  Half() = default;
  TORCHNNX_INLINE explicit Half(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const std::uint32_t all = bit_cast<std::uint32_t>(value), magnitude = all & 0x7fffffff;
    std::uint32_t result;
    if (magnitude >= 0x47800000) {
      result = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    } else if (magnitude < 0x38800000) {
      // The spacing of floats next to 0.5 is that of the subnormal halves, so this sum rounds.
      result = bit_cast<std::uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
    } else {
      result = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    }
    bits = static_cast<std::uint16_t>(result | (all >> 16 & 0x8000));
#endif
  }
  TORCHNNX_INLINE explicit operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const std::uint32_t magnitude = bits & 0x7fffu, sign = (bits & 0x8000u) << 16;
    const std::uint32_t result =
        magnitude < 0x400 ? bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24f)
                          : (magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000 : 0x38000000);
    return bit_cast<float>(result | sign);
#endif
  }
};

struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;
  TORCHNNX_INLINE explicit BFloat16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const std::uint32_t all = bit_cast<std::uint32_t>(value);
    bits = static_cast<std::uint16_t>(value != value ? 0x7fc0
                                                     : (all + 0x7fff + (all >> 16 & 1)) >> 16);
#endif
  }
  TORCHNNX_INLINE explicit operator float() const {
    return bit_cast<float>(static_cast<std::uint32_t>(bits) << 16);
  }
};

template <class T>
constexpr bool is_half_type = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;

// The type that arithmetic on stored elements of type T is done in.
template <class T>
using Accumulator = std::conditional_t<is_half_type<T>, float, T>;

// Calls body(T{}) with the C++ type of a floating-point dtype.
template <class Body>
decltype(auto) with_float_type(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::float64: return body(double{});
    case DType::float32: return body(float{});
    case DType::float16: return body(Half{});
    case DType::bfloat16: return body(BFloat16{});
    default: throw std::invalid_argument("expected a floating-point dtype");
  }
}

// The same for every dtype; bool is read as uint8.
template <class Body>
decltype(auto) with_any_type(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::boolean:
    case DType::uint8: return body(std::uint8_t{});
    case DType::int8: return body(std::int8_t{});
    case DType::int16: return body(std::int16_t{});
    case DType::int32: return body(std::int32_t{});
    case DType::int64: return body(std::int64_t{});
    default: return with_float_type(dtype, body);
  }
}

}  // namespace torchnnx
