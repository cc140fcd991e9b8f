// The hot path of `Guards.hold` in paddle_fusion/integrations/verify/guards.py: a few hundred lookups a call.
#pragma once

#include "bindings/python/object.h"

namespace pf::python {

// A step's weights push the guards out of the cache, so each row's owner is fetched this early.
constexpr int kRowsAhead = 16;

// The entry, or null. A dict subclass is read as a dict, so that none of its Python code runs.
inline Owned entry_of(PyObject* mapping, PyObject* key) {
  if (PyDict_Check(mapping)) return Owned(Py_XNewRef(PyDict_GetItem(mapping, key)));
  return checked(PySequence_Contains(mapping, key)) ? own(PyObject_GetItem(mapping, key)) : nullptr;
}

inline Owned attribute_of(PyObject* owner, PyObject* name) {
  Owned value(PyObject_GetAttr(owner, name));
  if (!value) PyErr_Clear();
  return value;
}

// These give an address to compare, or null. Taking a reference to a dict's value would cost a cache miss.
inline const void* entry_address(PyObject* mapping, PyObject* key) {
  if (!PyDict_Check(mapping)) return entry_of(mapping, key).get();
  const PyObject* const value = PyDict_GetItemWithError(mapping, key);  // quicker than suppressing errors
  if (!value && PyErr_Occurred()) throw PythonError{};
  return value;
}
inline const void* attribute_address(PyObject* owner, PyObject* name) {
  return attribute_of(owner, name).get();
}

// Whether read(owner, key) gives `expected` for each (owner, key, expected) in a flat tuple.
inline bool finds_the_same(PyObject* rows, PyObject* missing, const void* (*read)(PyObject*, PyObject*)) {
  for (Items items(rows); !items.done();) {
    items.prefetch(3 * kRowsAhead);
    PyObject *const owner = items.next(), *const key = items.next(), *const expected = items.next();
    const void* const found = read(owner, key);
    if ((found ? found : missing) != expected) return false;
  }
  return true;
}

// The same for each (container, tuple of its members).
inline bool holds_the_same(PyObject* rows) {
  for (Items items(rows); !items.done();) {
    items.prefetch(2 * kRowsAhead);
    PyObject* const container = items.next();
    Items expected(items.next());
    // Most are a layer's hooks, which are empty.
    if (expected.done() && PyDict_Check(container) && PyDict_Size(container) == 0) continue;
    const Owned members = own(PySequence_Tuple(container));
    Items found(members.get());
    if (found.size() != expected.size()) return false;
    while (!found.done())
      if (found.next() != expected.next()) return false;
  }
  return true;
}

// The same for each (dict, the key of a weight, its shape), by equality.
inline bool has_the_same_shapes(PyObject* rows, PyObject* missing) {
  static PyObject* const name = borrowed(PyUnicode_InternFromString("shape"));
  for (Items items(rows); !items.done();) {
    PyObject *const store = items.next(), *const key = items.next(), *const expected = items.next();
    const Owned weight = entry_of(store, key), shape = weight ? attribute_of(weight.get(), name) : nullptr;
    if (!checked(PyObject_RichCompareBool(shape ? shape.get() : missing, expected, Py_EQ))) return false;
  }
  return true;
}

// is_unchanged(entries, attributes, containers, shapes, the value that stands for a missing one) -> bool
inline Owned is_unchanged(Arguments given, Py_ssize_t count) {
  if (count != 5) throw std::invalid_argument("expected five arguments");
  PyObject* const missing = given[4];
  return own(PyBool_FromLong(finds_the_same(given[0], missing, entry_address) &&
                             finds_the_same(given[1], missing, attribute_address) &&
                             holds_the_same(given[2]) && has_the_same_shapes(given[3], missing)));
}

}  // namespace pf::python
