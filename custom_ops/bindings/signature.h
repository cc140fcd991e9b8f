// The key under which dispatch caches a decision: `_signature` in paddle_fusion/dispatch.py, as bytes.
#pragma once

#include "bindings/python.h"

namespace pf::python {

template <class... Values>
void append(std::string& key, char kind, Values... values) {
  key += kind;
  (key.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
}

// Without gradients no decision depends on `stop_gradient`, which is slow to read.
inline void describe(PyObject* x, std::string& key, bool grad_enabled, int depth = 0) {
  if (x == &_Py_NoneStruct || x == &_Py_TrueStruct || x == &_Py_FalseStruct) {
    append(key, x == &_Py_NoneStruct ? 'N' : x == &_Py_TrueStruct ? 'T' : 'F');
  } else if (has_type(x, PyTuple_Type) && depth < 2) {
    const ssize_t size = PyTuple_Size(x);
    append(key, '(', size);
    for (ssize_t i = 0; i < size; ++i) describe(PyTuple_GetItem(x, i), key, grad_enabled, depth + 1);
  } else if (has_type(x, PyLong_Type)) {
    append(key, 'i', usual(PyLong_AsLongLong(x)));
  } else if (has_type(x, PyFloat_Type)) {
    append(key, 'f', PyFloat_AsDouble(x));
  } else if (has_type(x, PyUnicode_Type)) {
    const std::string_view text = text_in(x);
    append(key, 's', text.size());
    key += text;
  } else {
    const phi::DenseTensor& tensor = *dense(tensor_in(x));
    const phi::DDim& dims = tensor.meta().dims;
    append(key, 'x', tensor.meta().dtype, grad_enabled && !stops_gradient(x),
           tensor.Holder()->place().HashValue(), dims.size());
    for (int i = 0; i < dims.size(); ++i) append(key, ',', dims[i]);
  }
}

// signature(*arguments) -> bytes, or None if an argument is of an unusual type.
inline PyObject* signature(PyObject* is_grad_enabled, PyObject* arguments) {
  try {
    const bool grad_enabled = was_true(PyObject_CallNoArgs(is_grad_enabled));
    std::string key(1, grad_enabled);
    key.reserve(512);
    describe(arguments, key, grad_enabled);
    return PyBytes_FromStringAndSize(key.data(), key.size());
  } catch (...) {
    PyErr_Clear();
    return Py_BuildValue("");
  }
}

}  // namespace pf::python
