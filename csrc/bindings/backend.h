// What differs between the CPU and the CUDA module. Each links one definition of these.
#pragma once

#include "bindings/tensor.h"
#include "core/kernels.h"

namespace torchnnx::bindings {
// Adds every function to a backend's module. It is compiled once for all of them.
void fill_module(py::module_& module);
}  // namespace torchnnx::bindings

namespace torchnnx::bindings::backend {

// The DLPack device type that the kernels read.
extern const int kDeviceType;

const Kernels& kernels();

// For a call on `tensor`'s device. Made and destroyed with the GIL held.
Context context_for(const Tensor& tensor);

// Announces that a kernel is about to write all of `result`, which is dense.
void prepare_result(const Tensor& result);

// Adds the functions that only this module has.
void bind(py::module_& module);

}  // namespace torchnnx::bindings::backend
