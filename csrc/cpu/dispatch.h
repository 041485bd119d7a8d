// The choice of instruction set.
#pragma once

#include <vector>

#include "core/kernels.h"

namespace torchnnx::cpu {

struct Variant {
  const char* name;
  const Kernels& (*kernels)();
  bool has_bfloat16_products = false;
};

// The variants that were built and that this processor runs, the fastest last.
std::vector<Variant> supported_variants();

// Whether the processor has units for whole bfloat16 matrices, which no variant uses.
bool has_matrix_units();

}  // namespace torchnnx::cpu
