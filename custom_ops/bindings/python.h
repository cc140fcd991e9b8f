// The little of Python's stable ABI that the eager path needs, and Paddle's conversions. Declared here so
// that a build needs no Python headers and serves every Python version.
#pragma once

#include <sys/types.h>

#include "bindings/dense.h"

extern "C" {
typedef struct _object PyObject;

struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* arguments);
  int flags = 1;  // METH_VARARGS
  const char* doc = nullptr;
};

extern PyObject _Py_NoneStruct, _Py_TrueStruct, _Py_FalseStruct;
extern PyObject PyFloat_Type, PyList_Type, PyLong_Type, PyTuple_Type, PyUnicode_Type;

void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
PyObject* Py_BuildValue(const char*, ...);
PyObject* PyBytes_FromStringAndSize(const char*, ssize_t);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
void PyErr_Clear();
PyObject* PyErr_Occurred();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
double PyFloat_AsDouble(PyObject*);
PyObject* PyList_GetItem(PyObject*, ssize_t);
PyObject* PyList_New(ssize_t);
int PyList_SetItem(PyObject*, ssize_t, PyObject*);
ssize_t PyList_Size(PyObject*);
long long PyLong_AsLongLong(PyObject*);
PyObject* PyObject_Call(PyObject*, PyObject* arguments, PyObject* keywords);
PyObject* PyObject_CallNoArgs(PyObject*);
PyObject* PyObject_GetAttr(PyObject*, PyObject*);
PyObject* PyObject_Type(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, ssize_t);
ssize_t PyTuple_Size(PyObject*);
const char* PyUnicode_AsUTF8AndSize(PyObject*, ssize_t*);
PyObject* PyUnicode_InternFromString(const char*);
}

namespace paddle::pybind {
bool PyCheckTensor(PyObject*);
Tensor& CastPyArg2Tensor(PyObject*, ssize_t position);
PyObject* ToPyObject(const Tensor&, bool none_if_uninitialised);
}  // namespace paddle::pybind

namespace pf::python {

// Thrown where the eager path meets anything out of the ordinary, which is then left to Paddle or Python.
struct Unusual {};

template <class T>
T usual(T value, bool holds = true) {
  if (!holds || PyErr_Occurred()) throw Unusual{};
  return value;
}

inline bool has_type(PyObject* x, PyObject& type) {
  PyObject* const found = PyObject_Type(x);
  Py_DecRef(found);
  return found == &type;
}

// Releases `result`, a new reference, and says whether it was True.
inline bool was_true(PyObject* result) {
  Py_DecRef(result);
  return usual(result) == &_Py_TrueStruct;
}

inline paddle::Tensor& tensor_in(PyObject* x) {
  paddle::Tensor& tensor = paddle::pybind::CastPyArg2Tensor(usual(x, paddle::pybind::PyCheckTensor(x)), 0);
  const phi::DenseTensor* const found = dense(tensor);
  if (!found || !found->Holder()) throw Unusual{};
  return tensor;
}

inline bool stops_gradient(PyObject* tensor) {
  static PyObject* const name = PyUnicode_InternFromString("stop_gradient");
  return was_true(PyObject_GetAttr(tensor, name));
}

inline std::string_view text_in(PyObject* x) {
  ssize_t size;
  const char* const text = usual(PyUnicode_AsUTF8AndSize(x, &size));
  return {text, static_cast<size_t>(size)};
}

}  // namespace pf::python
