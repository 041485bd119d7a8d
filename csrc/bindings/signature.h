// A key for remembering the checks of a call: all that they can see of its arguments, as bytes.
#pragma once

#include <cstring>

#include "bindings/tensor.h"

namespace torchnnx::bindings {

// Each `add` returns false for what has no key, or does not fit.
class Signature {
 public:
  // Not a subclass, which may answer questions about itself as it likes.
  bool add_tensor(PyObject* object) {
    if (object == Py_None) return add_word('n');
    if (Py_TYPE(object) != torch.tensor_type && Py_TYPE(object) != torch.parameter_type)
      return false;
    dlpack::Tensor tensor;
    if (torch.exchange->describe(object, &tensor) != 0) return PyErr_Clear(), false;
    return add_word('t') && add_word(tensor.device_type) && add_word(tensor.device_id) &&
           add_word(tensor.type_code << 24 | tensor.type_bits << 16 | tensor.type_lanes) &&
           add_counted(tensor.sizes, tensor.rank * sizeof(int64_t)) &&
           add_counted(tensor.strides, tensor.rank * sizeof(int64_t));
  }

  // Unlike a dict's keys, this tells 1 from 1.0 and True, and 0.0 from -0.0.
  bool add_option(PyObject* object) {
    if (object == Py_None) return add_word('n');
    if (PyBool_Check(object)) return add_word(object == Py_True ? 'T' : 'F');
    if (PyLong_CheckExact(object)) {
      int overflows;
      const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflows);
      return !overflows && add_word('i') && add_word(value);
    }
    if (PyFloat_CheckExact(object))
      return add_word('f') && add_word(bit_cast<int64_t>(PyFloat_AS_DOUBLE(object)));
    if (PyUnicode_CheckExact(object))
      return PyUnicode_IS_ASCII(object) && add_word('s') &&
             add_counted(PyUnicode_DATA(object), PyUnicode_GET_LENGTH(object));
    const bool is_shape = Py_TYPE(object) == torch.size_type;
    if (!is_shape && !PyTuple_CheckExact(object) && !PyList_CheckExact(object)) return false;
    if (!add_word(is_shape ? 'S' : PyTuple_CheckExact(object) ? '(' : '[')) return false;
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i)
      if (!add_option(PySequence_Fast_GET_ITEM(object, i))) return false;
    return add_word(')');
  }

  py::bytes bytes() const { return {bytes_, size_}; }

 private:
  bool add(const void* data, std::size_t count) {
    if (count > sizeof(bytes_) - size_) return false;
    if (count > 0) memcpy(bytes_ + size_, data, count);
    size_ += count;
    return true;
  }
  bool add_word(int64_t word) { return add(&word, sizeof(word)); }
  bool add_counted(const void* data, std::size_t count) {
    return add_word(count) && add(data, count);
  }

  char bytes_[1024];
  std::size_t size_ = 0;
};

// Of arguments that begin with so many optional tensors; None if they have no key.
inline py::object signature(const py::tuple& arguments, Py_ssize_t tensors) {
  Signature key;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(arguments.ptr()); ++i) {
    PyObject* const argument = PyTuple_GET_ITEM(arguments.ptr(), i);
    if (!(i < tensors ? key.add_tensor(argument) : key.add_option(argument))) return py::none();
  }
  return key.bytes();
}

}  // namespace torchnnx::bindings
