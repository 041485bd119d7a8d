// The pybind11 caster for a window's numbers, which allocates nothing.
#pragma once

#include <pybind11/pybind11.h>

#include "core/view.h"

namespace torchnnx::bindings {

constexpr int kFields = 7;  // of WindowAxis

// Python's `Window`: a tuple for each field, with a number for each axis.
struct Numbers {
  int64_t rank, values[kAxes][kFields];  // the rank may be more than fits
};

}  // namespace torchnnx::bindings

namespace pybind11::detail {

template <>
struct type_caster<torchnnx::bindings::Numbers> {
  PYBIND11_TYPE_CASTER(torchnnx::bindings::Numbers, const_name("Window"));

  bool load(handle source, bool) {
    using torchnnx::bindings::kFields;
    if (!PyTuple_Check(source.ptr()) || PyTuple_GET_SIZE(source.ptr()) != kFields) return false;
    for (int field = 0; field < kFields; ++field) {
      PyObject* const numbers = PyTuple_GET_ITEM(source.ptr(), field);
      if (!PyTuple_Check(numbers)) return false;
      if (field == 0) value.rank = PyTuple_GET_SIZE(numbers);
      if (PyTuple_GET_SIZE(numbers) != value.rank) return false;
      for (int64_t axis = 0; axis < std::min<int64_t>(value.rank, torchnnx::kAxes); ++axis) {
        const int64_t number = PyLong_AsLongLong(PyTuple_GET_ITEM(numbers, axis));
        if (number == -1 && PyErr_Occurred()) return PyErr_Clear(), false;
        value.values[axis][field] = number;
      }
    }
    return true;
  }
};

}  // namespace pybind11::detail
