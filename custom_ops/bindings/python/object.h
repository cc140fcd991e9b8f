// Python's stable ABI, with C++ ownership and exceptions.
#pragma once

#include <Python.h>

#include <memory>
#include <new>
#include <stdexcept>
#include <string_view>

namespace pf::python {

// Thrown when Python's own error is already set.
struct PythonError {};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

// Takes the new reference that a call returned.
inline Owned own(PyObject* result) {
  if (!result) throw PythonError{};
  return Owned(result);
}

template <class... Arguments>
Owned call(PyObject* function, Arguments... arguments) {
  return own(PyObject_CallFunctionObjArgs(function, arguments..., nullptr));
}

// For the conversions that report an error by returning -1.
template <class T>
T checked(T value) {
  if (value == T(-1) && PyErr_Occurred()) throw PythonError{};
  return value;
}

inline int64_t to_integer(PyObject* x) { return checked(PyLong_AsLongLong(x)); }
inline double to_double(PyObject* x) { return checked(PyFloat_AsDouble(x)); }
inline bool to_bool(PyObject* x) { return checked(PyObject_IsTrue(x)); }

inline std::string_view to_text(PyObject* x) {
  Py_ssize_t size;
  const char* const text = PyUnicode_AsUTF8AndSize(x, &size);
  if (!text) throw PythonError{};
  return {text, static_cast<size_t>(size)};
}

// Walks a tuple, which lends its items.
class Items {
 public:
  explicit Items(PyObject* tuple) : tuple_(tuple), size_(tuple ? checked(PyTuple_Size(tuple)) : 0) {}

  bool done() const { return next_ == size_; }
  Py_ssize_t size() const { return size_; }
  PyObject* next() {
    if (done()) throw std::invalid_argument("there are too few arguments");
    return PyTuple_GetItem(tuple_, next_++);
  }

 private:
  PyObject* tuple_;
  Py_ssize_t size_, next_ = 0;
};

// Lets other Python threads run while a kernel does.
struct WithoutGil {
  PyThreadState* const state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

// A module function, as METH_FASTCALL takes it, from one that may throw.
template <Owned (*kFunction)(PyObject* const* arguments, Py_ssize_t count)>
PyObject* entry(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  try {
    return kFunction(arguments, count).release();
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_SetString(PyExc_MemoryError, "there is no memory for a kernel's output or scratch space");
  } catch (const std::length_error&) {
    PyErr_SetString(PyExc_MemoryError, "a kernel's scratch space would be too large");
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  }
  return nullptr;
}

}  // namespace pf::python
