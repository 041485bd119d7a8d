// How a family of kernels is listed.
//
// Its contract, core/<family>.h, defines one macro with a line for each kernel:
//
//   KERNEL(name, parameters...)       every backend defines it
//   CPU_KERNEL(name, parameters...)   only the CPU does
//
// A backend defines `void <family>::name(const Context&, parameters...)` in its own namespace, and
// the bindings define `name`, which Python calls. The declarations, the tables of core/kernels.h
// and the Python module all come from the list and match by name, so a kernel that is missing, or
// has other parameters, does not link.
#pragma once

#include "core/context.h"

// The backend that is being compiled: one CPU variant, or CUDA.
#ifdef TORCHNNX_ISA
#define TORCHNNX_BACKEND TORCHNNX_ISA
#define TORCHNNX_IF_CPU(ENTRY) ENTRY
#else
#define TORCHNNX_BACKEND cuda
#define TORCHNNX_IF_CPU(ENTRY) TORCHNNX_SKIP_KERNEL
#endif
#define TORCHNNX_SKIP_KERNEL(...)

// Hidden, or the linker would leave a missing definition for the import to find.
#define TORCHNNX_DECLARE_KERNEL(name, ...) \
  __attribute__((visibility("hidden"))) void name(const Context&, __VA_ARGS__);

#define TORCHNNX_DECLARE_FAMILY(family, LIST)                             \
  namespace TORCHNNX_BACKEND::family {                                    \
  LIST(TORCHNNX_DECLARE_KERNEL, TORCHNNX_IF_CPU(TORCHNNX_DECLARE_KERNEL)) \
  }
