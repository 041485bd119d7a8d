// Everything a backend provides: one table of the kernels that the families list.
#pragma once

#include "core/activation.h"
#include "core/attention.h"
#include "core/columns.h"
#include "core/convolution.h"
#include "core/jet.h"
#include "core/normalization.h"
#include "core/pooling.h"
#include "core/resampling.h"
#include "core/runner.h"

#define TORCHNNX_OP_FAMILIES(FAMILY)                    \
  FAMILY(activation, TORCHNNX_ACTIVATION_KERNELS)       \
  FAMILY(attention, TORCHNNX_ATTENTION_KERNELS)         \
  FAMILY(columns, TORCHNNX_COLUMN_KERNELS)              \
  FAMILY(convolution, TORCHNNX_CONVOLUTION_KERNELS)     \
  FAMILY(jet, TORCHNNX_JET_KERNELS)                     \
  FAMILY(normalization, TORCHNNX_NORMALIZATION_KERNELS) \
  FAMILY(pooling, TORCHNNX_POOLING_KERNELS)             \
  FAMILY(resampling, TORCHNNX_RESAMPLING_KERNELS)

// The runner's kernels belong to no op, and have bindings of another kind.
#define TORCHNNX_FAMILIES(FAMILY) \
  TORCHNNX_OP_FAMILIES(FAMILY) FAMILY(runner, TORCHNNX_RUNNER_KERNELS)

namespace torchnnx {

#define TORCHNNX_FIELD(name, ...) void (*name)(const Context&, __VA_ARGS__) = nullptr;
#define TORCHNNX_FIELDS(family, LIST) LIST(TORCHNNX_FIELD, TORCHNNX_FIELD)

// A field for each kernel, null if the backend lacks it.
struct Kernels {
  TORCHNNX_FAMILIES(TORCHNNX_FIELDS)
};

}  // namespace torchnnx

#define TORCHNNX_FILL_FIELD(name, ...) table.name = members::name;
#define TORCHNNX_FILL_FIELDS(family, LIST)                          \
  {                                                                 \
    namespace members = family;                                     \
    LIST(TORCHNNX_FILL_FIELD, TORCHNNX_IF_CPU(TORCHNNX_FILL_FIELD)) \
  }

// Each CPU variant and the CUDA backend expands this once, inside its own namespace.
#define TORCHNNX_DEFINE_KERNELS()             \
  const Kernels& kernels() {                  \
    static constexpr Kernels filled = [] {    \
      Kernels table;                          \
      TORCHNNX_FAMILIES(TORCHNNX_FILL_FIELDS) \
      return table;                           \
    }();                                      \
    return filled;                            \
  }
