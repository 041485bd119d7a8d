// The loop of the eager gate, which in Python would take as long as a small kernel.
// torchnnx/_core/gate.py gives it its questions, and explains them.
#pragma once

#include "bindings/tensor.h"

namespace torchnnx::bindings {

// The tuples that a gate is made from.
enum GateField { kAnswers, kWatchers, kDevices, kStorage, kLaziness, kRequiresGrad, kGradMode };
enum GateAnswer { kDispatch, kRun, kRecord };

// Whether any of `questions` holds. Each is a function, or the name of an attribute of `tensor`.
inline bool any_holds(PyObject* questions, PyObject* tensor = nullptr) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(questions); ++i) {
    PyObject* const question = PyTuple_GET_ITEM(questions, i);
    PyObject* const given = tensor && PyUnicode_Check(question)
                                ? PyObject_GetAttr(tensor, question)
                                : PyObject_Vectorcall(question, &tensor, tensor ? 1 : 0, nullptr);
    if (!given) throw py::error_already_set();
    const int truth = PyObject_IsTrue(given);
    Py_DECREF(given);
    if (truth < 0) throw py::error_already_set();
    if (truth) return true;
  }
  return false;
}

// The tensors end where `arguments` has something that is neither a tensor nor None.
inline GateAnswer decide(PyObject* gate, PyObject* arguments) {
  const auto field = [&](GateField index) { return PyTuple_GET_ITEM(gate, index); };
  if (any_holds(field(kWatchers))) return kDispatch;
  bool records = false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(arguments); ++i) {
    PyObject* const each = PyTuple_GET_ITEM(arguments, i);
    if (each == Py_None) continue;
    if (Py_TYPE(each) != torch.tensor_type && Py_TYPE(each) != torch.parameter_type) {
      if (PyObject_TypeCheck(each, torch.tensor_type)) return kDispatch;
      break;
    }
    if (!any_holds(field(kStorage), each) || !any_holds(field(kDevices), each) ||
        any_holds(field(kLaziness), each))
      return kDispatch;
    records = records || any_holds(field(kRequiresGrad), each);
  }
  return records && any_holds(field(kGradMode)) ? kRecord : kRun;
}

// Not through pybind11, whose own dispatch costs as much as all the questions.
inline PyObject* ask_gate(PyObject* gate, PyObject* arguments) {
  if (!PyTuple_Check(arguments)) return PyErr_Format(PyExc_TypeError, "a gate takes a tuple");
  try {
    return Py_NewRef(PyTuple_GET_ITEM(PyTuple_GET_ITEM(gate, kAnswers), decide(gate, arguments)));
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  }
}

inline py::object make_gate(const py::tuple& fields) {
  static PyMethodDef method{"gate", ask_gate, METH_O, nullptr};
  bool fits = fields.size() == kGradMode + 1;
  for (const py::handle field : fields) fits = fits && PyTuple_Check(field.ptr());
  if (!fits || py::len(fields[kAnswers]) != kRecord + 1)
    throw py::value_error("make_gate: expected seven tuples, the first of three answers");
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, fields.ptr()));
}

}  // namespace torchnnx::bindings
