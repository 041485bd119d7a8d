// The pybind11 caster for a window's numbers, which allocates nothing.
#pragma once

#include <pybind11/pybind11.h>

#include "core/view.h"

namespace torchnnx::bindings {

constexpr int64_t kFields = 7;  // to an axis

// `count` is that of the sequence, which may be more than fit.
struct Numbers {
  int64_t count, values[kFields * kAxes];
};

}  // namespace torchnnx::bindings

namespace pybind11::detail {

template <>
struct type_caster<torchnnx::bindings::Numbers> {
  PYBIND11_TYPE_CASTER(torchnnx::bindings::Numbers, const_name("Sequence[int]"));

  bool load(handle source, bool) {
    if (!PyTuple_Check(source.ptr()) && !PyList_Check(source.ptr())) return false;
    const tuple items(reinterpret_borrow<object>(source));  // a list could change while it is read
    value.count = PyTuple_GET_SIZE(items.ptr());
    for (ssize_t i = 0; i < std::min<ssize_t>(value.count, std::size(value.values)); ++i) {
      value.values[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(items.ptr(), i));
      if (value.values[i] == -1 && PyErr_Occurred()) return PyErr_Clear(), false;
    }
    return true;
  }
};

}  // namespace pybind11::detail
