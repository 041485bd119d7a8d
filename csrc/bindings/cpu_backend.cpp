#include <pybind11/stl.h>

#include <string>

#include "bindings/aligned_copy.h"
#include "bindings/backend.h"
#include "bindings/gate.h"
#include "bindings/guards.h"
#include "bindings/plan.h"
#include "bindings/resampling.h"
#include "bindings/signature.h"
#include "cpu/caches.h"
#include "cpu/dispatch.h"
#include "cpu/scratch.h"
#include "cpu/threads.h"

namespace torchnnx::bindings::backend {
namespace {

cpu::Variant active;
thread_local double saved_products = 0;

}  // namespace

const int kDeviceType = dlpack::kCpu;

const Kernels& kernels() { return active.kernels(); }

// OpenMP's own setting is per calling thread, so torch's is read at every call.
Context context_for(const Tensor&) {
  Context context;
  context.threads = torch.get_num_threads().cast<int>();
  context.has_bfloat16_products = active.has_bfloat16_products;
  context.saved_products = &saved_products;
  return context;
}

void align(Tensor& tensor) {
  if (tensor.device_type == kDeviceType && tensor.numel() > 0)
    tensor.stand_in = std::make_shared<AlignedCopy>(tensor);
}

void prepare_result(const Tensor& result) {
  cpu::expect_full_write(result.data, result.numel() * size_of(result.dtype));
}

void bind(py::module_& module) {
  const std::vector<cpu::Variant> variants = cpu::supported_variants();
  if (variants.empty()) throw py::import_error("torchnnx was not built for this processor");
  active = variants.back();

  bind_runner(module.def_submodule("runner"));
  module.def("make_gate", make_gate);
  module.def("make_guards", guards::make);
  module.def("signature", signature);
  module.def("resampling_taps", resampling_taps);
  module.def("threading", cpu::threading_name);
  module.def("has_matrix_units", cpu::has_matrix_units);
  module.def("saved_products", [] { return saved_products; });
  module.def("caches", [] {
    return std::tuple(cpu::caches().first, cpu::caches().second, cpu::caches().last);
  });
  module.def("assume_caches", [](int64_t first, int64_t second, int64_t last) {
    cpu::assume_caches({first, second, last});
  });
  module.def("isa", [] { return active.name; });
  module.def("supported_isas", [variants] {
    py::list names;
    for (const cpu::Variant& variant : variants) names.append(variant.name);
    return names;
  });
  module.def("select_isa", [variants](const std::string& name) {
    for (const cpu::Variant& variant : variants)
      if (name == variant.name) return void(active = variant);
    throw py::value_error("select_isa: " + name + " is not a supported instruction set");
  });
}

}  // namespace torchnnx::bindings::backend

PYBIND11_MODULE(TORCHNNX_MODULE, module) { torchnnx::bindings::fill_module(module); }
