// The pybind11 caster from torch.Tensor to a description of its memory.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "core/dtype.h"

namespace torchnnx::bindings {

namespace py = pybind11;

// The part of the DLPack 1.x ABI that torch offers as Tensor.__dlpack_c_exchange_api__.
namespace dlpack {

constexpr int kCpu = 1, kCuda = 2;

struct Tensor {
  void* data;
  std::int32_t device_type, device_id, rank;
  std::uint8_t type_code, type_bits;
  std::uint16_t type_lanes;
  int64_t *sizes, *strides;
  std::uint64_t byte_offset;
};

struct Exchange {
  std::uint32_t major, minor;
  void* older_version;
  void (*owning_calls[3])();
  int (*describe)(void* tensor, Tensor* result);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_id, void** result);
};

}  // namespace dlpack

// Looked up once, when the module is imported, and never released.
struct Torch {
  PyTypeObject *tensor_type, *parameter_type, *size_type;
  py::handle get_num_threads;
  const dlpack::Exchange* exchange;
};
inline Torch torch;

inline void connect_to_torch() {
  const py::module_ module = py::module_::import("torch");
  py::object tensor_type = module.attr("Tensor");
  const py::capsule capsule = tensor_type.attr("__dlpack_c_exchange_api__");
  torch.exchange = capsule.get_pointer<dlpack::Exchange>();
  while (torch.exchange && torch.exchange->major != 1)
    torch.exchange = static_cast<const dlpack::Exchange*>(torch.exchange->older_version);
  if (!torch.exchange || !torch.exchange->describe)
    throw py::import_error(
        "torchnnx needs DLPack's 1.x exchange interface, which this torch lacks");
  torch.tensor_type = reinterpret_cast<PyTypeObject*>(tensor_type.release().ptr());
  torch.parameter_type = reinterpret_cast<PyTypeObject*>(
      py::object(module.attr("nn").attr("Parameter")).release().ptr());
  torch.size_type =
      reinterpret_cast<PyTypeObject*>(py::object(module.attr("Size")).release().ptr());
  torch.get_num_threads = py::object(module.attr("get_num_threads")).release();
}

// Memory that a kernel works on in place of a tensor's own.
struct StandIn {
  virtual ~StandIn() = default;
  virtual void write_back() const = 0;
};

// Any rank. `sizes` and `strides` belong to the tensor: copy them before releasing the GIL.
struct Tensor {
  py::handle object;
  void* data;
  DType dtype;
  int device_type, device, rank;
  const int64_t *sizes, *strides;
  std::shared_ptr<const StandIn> stand_in = {};  // owns `data` and `strides`, if there is one

  bool is_aligned() const {
    return (reinterpret_cast<std::uintptr_t>(data) & (size_of(dtype) - 1)) == 0;
  }
  int64_t numel() const {
    std::uint64_t count = 1;  // the other sizes of an empty tensor may overflow
    for (int axis = 0; axis < rank; ++axis) count *= sizes[axis];
    return static_cast<int64_t>(count);
  }
};

inline DType dtype_of(const dlpack::Tensor& tensor) {
  constexpr int kInt = 0, kUnsigned = 100, kFloat = 200, kBFloat = 400, kBool = 600;
  switch (100 * tensor.type_code + tensor.type_bits) {
    case kFloat + 64: return DType::float64;
    case kFloat + 32: return DType::float32;
    case kFloat + 16: return DType::float16;
    case kBFloat + 16: return DType::bfloat16;
    case kBool + 8: return DType::boolean;
    case kUnsigned + 8: return DType::uint8;
    case kInt + 8: return DType::int8;
    case kInt + 16: return DType::int16;
    case kInt + 32: return DType::int32;
    case kInt + 64: return DType::int64;
    default: throw py::type_error("torchnnx has no kernel for this dtype");
  }
}

inline Tensor describe(py::handle object) {
  dlpack::Tensor raw;
  if (torch.exchange->describe(object.ptr(), &raw) != 0) throw py::error_already_set();
  void* data = raw.data ? static_cast<char*>(raw.data) + raw.byte_offset : nullptr;
  const Tensor tensor{object,        data,     dtype_of(raw), raw.device_type,
                      raw.device_id, raw.rank, raw.sizes,     raw.strides};
  if (!data && tensor.numel() > 0) throw py::value_error("torchnnx got a tensor without memory");
  return tensor;
}

namespace backend {
// Gives a misaligned tensor a stand-in, if the backend can.
void align(Tensor& tensor);
}  // namespace backend

}  // namespace torchnnx::bindings

namespace pybind11::detail {

template <>
struct type_caster<torchnnx::bindings::Tensor> {
  PYBIND11_TYPE_CASTER(torchnnx::bindings::Tensor, const_name("torch.Tensor"));

  bool load(handle source, bool) {
    if (!PyObject_TypeCheck(source.ptr(), torchnnx::bindings::torch.tensor_type)) return false;
    value = torchnnx::bindings::describe(source);
    if (!value.is_aligned()) torchnnx::bindings::backend::align(value);
    return true;
  }
};

}  // namespace pybind11::detail
