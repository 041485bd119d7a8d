// The loop that compares a compiled function's state with what its capture read. In Python it
// would take longer than a small step. torchnnx/_compile/guards.py writes the rows, and explains
// them.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "bindings/tensor.h"

namespace torchnnx::bindings::guards {

enum Field { kRows, kKept, kWritten, kRead, kMissing };
enum Column { kLoad, kSource, kKey, kCheck, kExpected };
enum Load { kConstant, kItem, kIndex, kAttribute, kNamespace, kCall, kAsk };
enum Check { kAny, kIs, kEquals, kSame, kType, kLength, kKeys, kTensor };
constexpr Py_ssize_t kNotDistinct = -1, kOverlapping = -2;

inline PyObject* at(PyObject* tuple, Py_ssize_t index) { return PyTuple_GET_ITEM(tuple, index); }
inline Py_ssize_t number(PyObject* tuple, Py_ssize_t index) {
  return PyLong_AsSsize_t(at(tuple, index));
}
inline py::object owned(PyObject* object) {
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}
inline bool has_type(PyObject* object, PyObject* type) {
  return reinterpret_cast<PyObject*>(Py_TYPE(object)) == type;
}

// Unlike `==`, this tells 1 from 1.0 and 0.0 from -0.0, and takes a NaN for itself.
inline bool equal(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b) || PyObject_TypeCheck(a, torch.tensor_type)) return false;
  if (PyFloat_Check(a))
    return bit_cast<int64_t>(PyFloat_AS_DOUBLE(a)) == bit_cast<int64_t>(PyFloat_AS_DOUBLE(b));
  if (PyTuple_Check(a)) {
    bool same = PyTuple_GET_SIZE(a) == PyTuple_GET_SIZE(b);
    for (Py_ssize_t i = 0; same && i < PyTuple_GET_SIZE(a); ++i) same = equal(at(a, i), at(b, i));
    return same;
  }
  const int truth = PyObject_RichCompareBool(a, b, Py_EQ);
  if (truth < 0) throw py::error_already_set();
  return truth;
}

inline py::object load(Py_ssize_t how, PyObject* source, PyObject* key, PyObject* missing) {
  PyObject* borrowed = nullptr;
  switch (how) {
    case kConstant: borrowed = key; break;
    case kItem:
      borrowed = PyDict_GetItemWithError(source, key);
      if (!borrowed && PyErr_Occurred()) throw py::error_already_set();
      break;
    case kIndex:
      if (const Py_ssize_t index = PyLong_AsSsize_t(key);
          (PyList_Check(source) || PyTuple_Check(source)) && index >= 0 && index < Py_SIZE(source))
        borrowed = PySequence_Fast_GET_ITEM(source, index);
      break;
    case kAttribute:
      if (PyObject* const found = PyObject_GetAttr(source, key)) return owned(found);
      if (!PyErr_ExceptionMatches(PyExc_AttributeError) &&
          !PyErr_ExceptionMatches(PyExc_ValueError))  // which an empty cell raises
        throw py::error_already_set();
      PyErr_Clear();
      break;
    case kNamespace: return owned(PyObject_GenericGetDict(source, nullptr));
    case kCall: return owned(PyObject_CallOneArg(key, source));
    default: return owned(PyObject_CallNoArgs(key));
  }
  return py::reinterpret_borrow<py::object>(borrowed ? borrowed : missing);
}

// A subclass may redefine `__len__`.
inline Py_ssize_t length(PyObject* object) {
  return PyTuple_Check(object) || PyList_Check(object) ? Py_SIZE(object) : PyObject_Size(object);
}

inline bool has_keys(PyObject* dict, PyObject* keys) {
  if (!PyDict_Check(dict) || PyDict_GET_SIZE(dict) != PyTuple_GET_SIZE(keys)) return false;
  if (PyDict_GET_SIZE(dict) > 1 && PyODict_Check(dict))  // it keeps an order of its own
    return equal(owned(PySequence_Tuple(owned(PyODict_Type.tp_iter(dict)).ptr())).ptr(), keys);
  PyObject* key;
  for (Py_ssize_t position = 0, i = 0; PyDict_Next(dict, &position, &key, nullptr); ++i)
    if (i >= PyTuple_GET_SIZE(keys) || !equal(key, at(keys, i))) return false;
  return true;
}

inline bool described(PyObject* object, dlpack::Tensor& tensor) {
  if (!PyObject_TypeCheck(object, torch.tensor_type)) return false;
  if (torch.exchange->describe(object, &tensor) != 0) return PyErr_Clear(), false;
  return tensor.data || std::count(tensor.sizes, tensor.sizes + tensor.rank, 0) > 0;
}

// `expected` has the type; the sizes and then the strides, with -1 for any; and pairs of a question
// and its answer. A question is a function or the name of an attribute.
inline bool is_tensor_like(PyObject* object, PyObject* expected) {
  dlpack::Tensor tensor;
  if (!has_type(object, at(expected, 0)) || !described(object, tensor)) return false;
  PyObject* const numbers = at(expected, 1);
  if (PyTuple_GET_SIZE(numbers) != 2 * tensor.rank) return false;
  for (int i = 0; i < 2 * tensor.rank; ++i) {
    const int64_t found = i < tensor.rank ? tensor.sizes[i] : tensor.strides[i - tensor.rank];
    if (const Py_ssize_t wanted = number(numbers, i); wanted >= 0 && wanted != found) return false;
  }
  if (tensor.device_type != number(expected, 2) || tensor.device_id != number(expected, 3))
    return false;
  for (Py_ssize_t i = 4; i + 1 < PyTuple_GET_SIZE(expected); i += 2) {
    PyObject* const question = at(expected, i);
    const Load how = PyUnicode_Check(question) ? kAttribute : kCall;
    if (load(how, object, question, Py_None).ptr() != at(expected, i + 1)) return false;
  }
  return true;
}

struct Extent {
  std::uintptr_t begin, end;
  bool is_written;
};

inline void add_extent(std::vector<Extent>& extents, PyObject* object, bool is_written) {
  dlpack::Tensor tensor;
  if (!described(object, tensor)) return;
  int64_t last = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.sizes[axis] == 0) return;
    last += (tensor.sizes[axis] - 1) * tensor.strides[axis];
  }
  const std::uintptr_t begin = reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.byte_offset;
  extents.push_back({begin, begin + (last + 1) * (tensor.type_bits / 8), is_written});
}

inline bool a_write_overlaps(std::vector<Extent>& extents) {
  std::sort(extents.begin(), extents.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
  std::uintptr_t end_of_any = 0, end_of_written = 0;
  for (const Extent& each : extents) {
    if (each.begin < (each.is_written ? end_of_any : end_of_written)) return true;
    end_of_any = std::max(end_of_any, each.end);
    if (each.is_written) end_of_written = std::max(end_of_written, each.end);
  }
  return false;
}

// The kept values as a list, or else the number of the row that fails.
inline py::object compare(PyObject* guards, PyObject* roots) {
  PyObject *const rows = at(guards, kRows), *const missing = at(guards, kMissing);
  std::vector<py::object> values;
  std::vector<PyObject*> distinct;
  values.reserve(PyTuple_GET_SIZE(rows));
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(rows); ++i) {
    PyObject* const row = at(rows, i);
    const Py_ssize_t source = number(row, kSource), how = number(row, kLoad);
    PyObject* const holder = source < 0 ? roots : values.at(source).ptr();
    PyObject* const value = values.emplace_back(load(how, holder, at(row, kKey), missing)).ptr();
    PyObject* const expected = at(row, kExpected);
    const Py_ssize_t check = number(row, kCheck);
    bool holds = true;
    switch (check) {
      case kIs: holds = value == expected; break;
      case kEquals: holds = equal(value, expected); break;
      case kSame: holds = value == values.at(PyLong_AsSsize_t(expected)).ptr(); break;
      case kType: holds = has_type(value, expected); break;
      case kLength:
        holds = has_type(value, at(expected, 0)) && length(value) == number(expected, 1);
        break;
      case kKeys:
        holds = has_type(value, at(expected, 0)) && has_keys(value, at(expected, 1));
        break;
      case kTensor: holds = is_tensor_like(value, expected); break;
    }
    if (PyErr_Occurred()) throw py::error_already_set();
    if (!holds) return py::int_(i);
    // An object that has one owner besides this list cannot have been reached twice.
    if (check >= kType && Py_REFCNT(value) > 2 && !PyTuple_Check(value)) distinct.push_back(value);
  }
  std::sort(distinct.begin(), distinct.end());
  if (std::adjacent_find(distinct.begin(), distinct.end()) != distinct.end())
    return py::int_(kNotDistinct);

  std::vector<Extent> extents;
  for (const Field field : {kWritten, kRead})
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(at(guards, field)); ++i)
      add_extent(extents, values.at(number(at(guards, field), i)).ptr(), field == kWritten);
  if (a_write_overlaps(extents)) return py::int_(kOverlapping);

  py::list kept(PyTuple_GET_SIZE(at(guards, kKept)));
  for (std::size_t i = 0; i < kept.size(); ++i) kept[i] = values.at(number(at(guards, kKept), i));
  return std::move(kept);
}

// Not through pybind11, whose functions would hide `guards` from the garbage collector.
inline PyObject* ask(PyObject* guards, PyObject* roots) {
  try {
    return compare(guards, roots).release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "a compiled function's guards: %s", error.what());
  }
}

inline bool is_tuple(PyObject* object, Py_ssize_t fewest) {
  return PyTuple_Check(object) && PyTuple_GET_SIZE(object) >= fewest;
}

inline bool is_row(PyObject* row) {
  if (!is_tuple(row, kExpected + 1)) return false;
  PyObject* const expected = at(row, kExpected);
  switch (number(row, kCheck)) {
    case -1: return PyErr_Clear(), false;
    case kLength: return is_tuple(expected, 2);
    case kKeys: return is_tuple(expected, 2) && is_tuple(at(expected, 1), 0);
    case kTensor: return is_tuple(expected, 4) && is_tuple(at(expected, 1), 0);
    default: return true;
  }
}

inline py::object make(const py::tuple& rows, const py::tuple& kept, const py::tuple& written,
                       const py::tuple& read, const py::object& missing) {
  static PyMethodDef method{"guards", ask, METH_O, nullptr};
  for (const py::handle row : rows)
    if (!is_row(row.ptr())) throw py::value_error("make_guards: a row is malformed");
  return owned(PyCFunction_New(&method, py::make_tuple(rows, kept, written, read, missing).ptr()));
}

}  // namespace torchnnx::bindings::guards
