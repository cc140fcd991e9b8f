// The hot path of `Guards.hold` in paddle_fusion/integrations/verify/guards.py: thousands of lookups a call.
// A step's weights push all of this out of the CPU's cache, so the time goes on cache misses.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "bindings/python/object.h"

namespace pf::python {

constexpr int kRowsAhead = 16, kDictsAhead = 4;

// The stable ABI hides a dict's pointers to its keys and values, which are its fifth and sixth words. A wrong
// prefetch does no harm.
inline void prefetch_tables(PyObject* dict) {
  if (!dict || !PyDict_Check(dict)) return;
  for (const int word : {4, 5})
    if (const uintptr_t table = reinterpret_cast<const uintptr_t*>(dict)[word])
      for (int line = 0; line < 4; ++line) __builtin_prefetch(reinterpret_cast<void*>(table + 64 * line));
}

// Null if there is none. A dict subclass is read as a dict, so that none of its Python code runs.
inline PyObject* entry_of(PyObject* dict, PyObject* key) {
  PyObject* const value = PyDict_GetItemWithError(dict, key);
  if (!value && PyErr_Occurred()) throw PythonError{};
  return value;
}

inline Owned attribute_of(PyObject* owner, PyObject* name) {
  Owned value(PyObject_GetAttr(owner, name));
  if (!value) PyErr_Clear();
  return value;
}

// Where PyDict_Next finds a key, or -1. Reading there misses the cache once, where hashing misses three
// times.
using Position = int32_t;

// The position is only a hint, since the dict may have changed.
inline PyObject* entry_at(PyObject* dict, PyObject* key, Py_ssize_t position) {
  PyObject *found, *value;
  if (position >= 0 && PyDict_Next(dict, &position, &found, &value) && found == key) return value;
  return entry_of(dict, key);
}

// positions_of(rows) -> bytes, with the Position of each key. A row is (dict, (key, value, key, value, ...)).
inline Owned positions_of(Arguments given, Py_ssize_t count) {
  if (count != 1) throw std::invalid_argument("expected one argument");
  std::vector<Position> positions;
  for (Items items(given[0]); !items.done();) {
    PyObject *const dict = items.next(), *key;
    std::unordered_map<PyObject*, Position> found;
    for (Py_ssize_t next = 0; PyDict_Next(dict, &next, &key, nullptr);) found[key] = Position(next - 1);
    for (Items entries(items.next()); !entries.done(); entries.next()) {
      const auto at = found.find(entries.next());
      positions.push_back(at == found.end() ? -1 : at->second);
    }
  }
  const auto bytes = reinterpret_cast<const char*>(positions.data());
  return own(PyBytes_FromStringAndSize(bytes, positions.size() * sizeof(Position)));
}

// Each of these takes its rows in one flat tuple. Here they are those of `positions_of`.
inline bool has_the_same_entries(PyObject* rows, PyObject* positions, PyObject* missing) {
  const size_t count = checked(PyBytes_Size(positions)) / sizeof(Position);
  const auto hints = reinterpret_cast<const Position*>(PyBytes_AsString(positions));
  size_t index = 0;
  for (Items items(rows); !items.done();) {
    __builtin_prefetch(items.peek(4 * kDictsAhead));
    __builtin_prefetch(items.peek(4 * kDictsAhead + 1));
    prefetch_tables(items.peek(2 * kDictsAhead));
    PyObject* const dict = items.next();
    for (Items entries(items.next()); !entries.done(); ++index) {
      PyObject* const found = entry_at(dict, entries.next(), index < count ? hints[index] : -1);
      if ((found ? found : missing) != entries.next()) return false;
    }
  }
  return true;
}

// (owner, name, value)
inline bool has_the_same_attributes(PyObject* rows, PyObject* missing) {
  for (Items items(rows); !items.done();) {
    __builtin_prefetch(items.peek(3 * kRowsAhead));
    __builtin_prefetch(items.peek(3 * kRowsAhead + 2));
    PyObject *const owner = items.next(), *const name = items.next(), *const expected = items.next();
    const Owned found = attribute_of(owner, name);
    if ((found ? found.get() : missing) != expected) return false;
  }
  return true;
}

// (container, tuple of its members)
inline bool has_the_same_members(PyObject* rows) {
  for (Items items(rows); !items.done();) {
    __builtin_prefetch(items.peek(2 * kRowsAhead));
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

// (dict, the key of a weight, its shape), compared by equality
inline bool has_the_same_shapes(PyObject* rows, PyObject* missing) {
  static PyObject* const name = borrowed(PyUnicode_InternFromString("shape"));
  std::vector<Owned> weights;  // all are found first, so that their cache misses overlap
  for (Items items(rows); !items.done(); __builtin_prefetch(items.next())) {
    __builtin_prefetch(items.peek(12 * kDictsAhead));
    prefetch_tables(items.peek(6 * kDictsAhead));
    PyObject *const store = items.next(), *const key = items.next();
    weights.emplace_back(Py_XNewRef(entry_of(store, key)));
  }
  for (size_t row = 0; row < weights.size(); ++row) {
    const Owned shape = weights[row] ? attribute_of(weights[row].get(), name) : nullptr;
    PyObject* const expected = PyTuple_GetItem(rows, 3 * row + 2);
    if (!checked(PyObject_RichCompareBool(shape ? shape.get() : missing, expected, Py_EQ))) return false;
  }
  return true;
}

// is_unchanged(entries, their positions, attributes, containers, shapes, the value for a missing one) -> bool
inline Owned is_unchanged(Arguments given, Py_ssize_t count) {
  if (count != 6) throw std::invalid_argument("expected six arguments");
  PyObject* const missing = given[5];
  return own(PyBool_FromLong(has_the_same_entries(given[0], given[1], missing) &&
                             has_the_same_attributes(given[2], missing) && has_the_same_members(given[3]) &&
                             has_the_same_shapes(given[4], missing)));
}

}  // namespace pf::python
