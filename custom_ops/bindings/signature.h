// The key under which dispatch caches a decision: `_signature` in paddle_fusion/dispatch.py, as bytes.
#pragma once

#include "bindings/python.h"

namespace pf::python {

template <class... Values>
void append(std::string& key, char kind, Values... values) {
  key += kind;
  (key.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
}

inline void describe(PyObject* x, std::string& key, int depth = 0) {
  if (x == &_Py_NoneStruct || x == &_Py_TrueStruct || x == &_Py_FalseStruct) {
    append(key, x == &_Py_NoneStruct ? 'N' : x == &_Py_TrueStruct ? 'T' : 'F');
  } else if (paddle::pybind::PyCheckTensor(x)) {
    const paddle::Tensor& tensor = tensor_in(x);
    const auto& dims = tensor.dims();
    append(key, 'x', tensor.dtype(), stops_gradient(x), tensor.place().HashValue(), dims.size());
    for (int i = 0; i < dims.size(); ++i) append(key, ',', dims[i]);
  } else if (has_type(x, PyTuple_Type) && depth < 2) {
    const ssize_t size = PyTuple_Size(x);
    append(key, '(', size);
    for (ssize_t i = 0; i < size; ++i) describe(PyTuple_GetItem(x, i), key, depth + 1);
  } else if (has_type(x, PyLong_Type)) {
    append(key, 'i', usual(PyLong_AsLongLong(x)));
  } else if (has_type(x, PyFloat_Type)) {
    append(key, 'f', PyFloat_AsDouble(x));
  } else {
    const std::string_view text = text_in(usual(x, has_type(x, PyUnicode_Type)));
    append(key, 's', text.size());
    key += text;
  }
}

// signature(*arguments) -> bytes, or None if an argument is of an unusual type.
inline PyObject* signature(PyObject*, PyObject* arguments) {
  try {
    std::string key;
    key.reserve(512);
    describe(arguments, key);
    return PyBytes_FromStringAndSize(key.data(), key.size());
  } catch (...) {
    PyErr_Clear();
    return Py_BuildValue("");
  }
}

}  // namespace pf::python
