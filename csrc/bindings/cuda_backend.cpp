#include <memory>

#include "bindings/backend.h"
#include "bindings/products.h"
#include "bindings/running.h"
#include "cuda/device.h"

namespace torchnnx::bindings::backend {
namespace {

py::handle byte_dtype;

// What a call borrows from torch until its kernels are enqueued. Its device is made current by
// torch's own guard, which does not create a context on the device that it returns to.
class Loan {
 public:
  explicit Loan(const Tensor& tensor) : like_(tensor.object) {
    if (cuda::runs_on_host() || cuda::active_device() == tensor.device) return;
    guard_ = py::module_::import("torch.cuda").attr("device")(tensor.device);
    guard_.attr("__enter__")();
  }

  ~Loan() {
    if (!guard_) return;
    try {
      guard_.attr("__exit__")(py::none(), py::none(), py::none());
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("torchnnx, restoring the current CUDA device");
    }
  }

  // The caching allocator hands a freed block only to later work on the stream that it was
  // allocated on, which is the one that the kernels use. So the block may go before they have run.
  void* allocate(std::size_t bytes) {
    const py::gil_scoped_acquire held;
    blocks_.push_back(like_.attr("new_empty")(bytes, py::arg("dtype") = byte_dtype));
    void* const data = describe(blocks_.back()).data;
    if (cuda::runs_on_host() && data) memset(data, 0xff, bytes);  // a stale read gives NaN
    return data;
  }

 private:
  py::handle like_;
  py::object guard_;
  std::vector<py::object> blocks_;
};

}  // namespace

const int kDeviceType = cuda::runs_on_host() ? dlpack::kCpu : dlpack::kCuda;

const Kernels& kernels() { return cuda::kernels(); }

Context context_for(const Tensor& tensor) {
  Context context;
  context.device = tensor.device;
  context.scratch = [loan = std::make_shared<Loan>(tensor)](std::size_t bytes) {
    return loan->allocate(bytes);
  };
  if (!cuda::runs_on_host() &&
      torch.exchange->current_stream(tensor.device_type, tensor.device, &context.stream) != 0)
    throw py::error_already_set();
  return context;
}

// Torch's own kernels fault on such a tensor, so none can be in use. `Call` refuses it.
void align(Tensor&) {}

void prepare_result(const Tensor&) {}

void bind(py::module_& module) {
  byte_dtype = py::object(py::module_::import("torch").attr("uint8")).release();
  module.def("require_usable_device", [](const Tensor& tensor) {
    const Loan loan(tensor);
    cuda::require_usable_device();
  });
  module.def("update_running", update_running);
  bind_products(module);
}

}  // namespace torchnnx::bindings::backend

PYBIND11_MODULE(TORCHNNX_MODULE, module) { torchnnx::bindings::fill_module(module); }
