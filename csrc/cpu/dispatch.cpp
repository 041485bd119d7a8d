#include "cpu/dispatch.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace torchnnx {

namespace wide {
const Kernels& kernels();
}
namespace baseline {
const Kernels& kernels();
}
namespace neon {
const Kernels& kernels();
}
namespace avx2 {
const Kernels& kernels();
}
namespace avx512 {
const Kernels& kernels();
}

namespace cpu {
namespace {

#ifdef __x86_64__
[[maybe_unused]] bool has_avx2() {
  unsigned a, b, features, d;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __get_cpuid(1, &a, &b, &features, &d) && (features & bit_F16C);
}

[[maybe_unused]] bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

[[maybe_unused]] bool has_avx512_bf16() {
  unsigned features, b, c, d;
  return has_avx512() && __get_cpuid_count(7, 1, &features, &b, &c, &d) && (features >> 5 & 1);
}
#endif

}  // namespace

std::vector<Variant> supported_variants() {
  std::vector<Variant> variants;
#ifdef TORCHNNX_HAS_WIDE
  if (has_avx2()) variants = {{"wide", wide::kernels}, {"wide_bf16", wide::kernels, true}};
#endif
#ifdef TORCHNNX_HAS_BASELINE
  variants.push_back({"baseline", baseline::kernels});
#endif
#ifdef TORCHNNX_HAS_NEON
  variants.push_back({"neon", neon::kernels});
#endif
#ifdef TORCHNNX_HAS_AVX2
  if (has_avx2()) variants.push_back({"avx2", avx2::kernels});
#endif
#ifdef TORCHNNX_HAS_AVX512
  if (has_avx512()) variants.push_back({"avx512", avx512::kernels});
  if (has_avx512_bf16()) variants.push_back({"avx512_bf16", avx512::kernels, true});
#endif
  return variants;
}

bool has_matrix_units() {
#ifdef __x86_64__
  unsigned a, b, c, features;
  return __get_cpuid_count(7, 0, &a, &b, &c, &features) && (features >> 22 & 1);  // AMX-BF16
#else
  return false;
#endif
}

}  // namespace cpu
}  // namespace torchnnx
