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

inline PyObject* borrowed(PyObject* result) {
  if (!result) throw PythonError{};
  return result;
}

// Takes the new reference that a call returned.
inline Owned own(PyObject* result) { return Owned(borrowed(result)); }

inline Owned none() { return Owned(Py_NewRef(Py_None)); }

template <class... Objects>
Owned call(PyObject* function, Objects... arguments) {
  return own(PyObject_CallFunctionObjArgs(function, arguments..., nullptr));
}

// For the conversions that report an error by returning -1.
template <class T>
T checked(T value) {
  if (value == T(-1) && PyErr_Occurred()) throw PythonError{};
  return value;
}

// These take no other type, since converting one could run Python code between reading a tensor and using it.
inline int64_t to_integer(PyObject* x) {
  if (!PyLong_Check(x)) throw std::invalid_argument("an argument is no int");
  return checked(PyLong_AsLongLong(x));
}
inline double to_double(PyObject* x) {
  if (!PyFloat_Check(x)) throw std::invalid_argument("an argument is no float");
  return PyFloat_AsDouble(x);
}
inline bool to_bool(PyObject* x) {
  if (!PyBool_Check(x)) throw std::invalid_argument("an argument is no bool");
  return x == Py_True;
}

inline std::string_view to_text(PyObject* x) {
  Py_ssize_t size;
  const char* const text = PyUnicode_AsUTF8AndSize(x, &size);
  if (!text) throw PythonError{};
  return {text, static_cast<size_t>(size)};
}

// Walks a tuple, which lends its items.
class Items {
 public:
  explicit Items(PyObject* tuple) : tuple_(tuple), size_(tuple ? size_of_tuple(tuple) : 0) {}

  bool done() const { return next_ == size_; }
  Py_ssize_t size() const { return size_; }
  PyObject* next() {
    if (done()) throw std::invalid_argument("there are too few arguments");
    return PyTuple_GetItem(tuple_, next_++);
  }
  // Null past the end.
  PyObject* peek(Py_ssize_t ahead) const {
    return next_ + ahead < size_ ? PyTuple_GetItem(tuple_, next_ + ahead) : nullptr;
  }

 private:
  static Py_ssize_t size_of_tuple(PyObject* x) {
    if (!PyTuple_Check(x)) throw std::invalid_argument("an argument is no tuple");
    return Py_SIZE(x);
  }

  PyObject* tuple_;
  Py_ssize_t size_, next_ = 0;
};

// Lets other Python threads run while a kernel does.
struct WithoutGil {
  PyThreadState* const state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

using Arguments = PyObject* const*;

// Runs the body of a function that Python called, and turns its exception into Python's.
template <class Body>
PyObject* guarded(Body body) {
  try {
    return body().release();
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
