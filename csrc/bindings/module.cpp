// What every backend's module has. Results come first in every signature.
#include "bindings/activation.h"
#include "bindings/attention.h"
#include "bindings/columns.h"
#include "bindings/convolution.h"
#include "bindings/jet.h"
#include "bindings/jet_stack.h"
#include "bindings/normalization.h"
#include "bindings/pooling.h"
#include "bindings/resampling.h"

// A listed kernel's binding is the function template of the same name. It is handed its `Kernel`,
// so it cannot call another by mistake. A backend's module leaves out the kernels that it lacks.
#define TORCHNNX_BIND(kernel, ...)                                 \
  if (backend::kernels().kernel) {                                 \
    struct Kernel {                                                \
      static const char* name() { return #kernel; }                \
      static auto function() { return backend::kernels().kernel; } \
    };                                                             \
    module.def(#kernel, kernel<Kernel>);                           \
  }
#define TORCHNNX_BIND_FAMILY(family, LIST) LIST(TORCHNNX_BIND, TORCHNNX_BIND)

void torchnnx::bindings::fill_module(py::module_& module) {
  connect_to_torch();
  backend::bind(module);
  TORCHNNX_OP_FAMILIES(TORCHNNX_BIND_FAMILY)
  module.def("conv_act", conv_act);
}
