// A short cut for eager calls that need no gradient. Paddle's `_run_custom_op` spends about 10 microseconds
// on bookkeeping, ten times what a one-token kernel takes; this calls the op's function straight away.
#pragma once

#include <unordered_map>

#include "bindings/python.h"
#include "bindings/tensors.h"

namespace pf::python {

using bindings::MaybeTensor;
using bindings::Tensor;
using bindings::Tensors;

// Converts a Python argument for a parameter of type T.
template <class T>
auto convert(PyObject* x) {
  using Plain = std::decay_t<T>;
  if constexpr (std::is_same_v<Plain, Tensor>) {
    Tensor tensor = tensor_in(x);
    if constexpr (std::is_same_v<T, Tensor&>) tensor.bump_inplace_version();
    return is_contiguous(dense(tensor)->meta()) ? tensor
                                                : usual(tensor, !std::is_same_v<T, Tensor&>).contiguous();
  } else if constexpr (std::is_same_v<Plain, MaybeTensor>) {
    return x == &_Py_NoneStruct ? MaybeTensor() : MaybeTensor(convert<Tensor>(x));
  } else if constexpr (std::is_same_v<Plain, bool>) {
    return usual(x == &_Py_TrueStruct, x == &_Py_TrueStruct || x == &_Py_FalseStruct);
  } else if constexpr (std::is_integral_v<Plain>) {
    const long long value = PyLong_AsLongLong(x);
    return usual<Plain>(value, static_cast<Plain>(value) == value);
  } else if constexpr (std::is_same_v<Plain, float>) {
    return usual<float>(PyFloat_AsDouble(x));
  } else if constexpr (std::is_same_v<Plain, std::string>) {
    return std::string(text_in(x));
  } else {
    Plain items(usual(PyList_Size(x)));
    for (size_t i = 0; i < items.size(); ++i)
      items[i] = convert<typename Plain::value_type>(usual(PyList_GetItem(x, i)));
    return items;
  }
}

// Lets other Python threads run while a kernel does.
struct WithoutGil {
  void* const state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

template <class Result, class... Parameters, size_t... i>
Tensors invoke(Result (*op)(Parameters...), PyObject* arguments, std::index_sequence<i...>) {
  std::tuple values{convert<Parameters>(usual(PyTuple_GetItem(arguments, 1 + i)))...};
  const WithoutGil released;
  if constexpr (std::is_void_v<Result>) {
    std::apply(op, values);
    return {};
  } else {
    return std::apply(op, values);
  }
}

template <class Result, class... Parameters>
Tensors invoke(Result (*op)(Parameters...), PyObject* arguments) {
  return invoke(op, usual(arguments, PyTuple_Size(arguments) == 1 + sizeof...(Parameters)),
                std::index_sequence_for<Parameters...>{});
}

template <auto kOp>
Tensors direct(PyObject* arguments) {
  return invoke(kOp, arguments);
}

inline bool any_trains(PyObject* arguments) {
  for (ssize_t i = 1; i < PyTuple_Size(arguments); ++i) {
    PyObject* const x = PyTuple_GetItem(arguments, i);
    if (paddle::pybind::PyCheckTensor(x) && !stops_gradient(x)) return true;
  }
  return false;
}

using DirectOps = std::unordered_map<std::string_view, Tensors (*)(PyObject*)>;
extern const DirectOps kDirectOps;

// run_op(name, *arguments) -> the op's new outputs, as `_run_custom_op`. `paddles` is that function and
// `is_grad_enabled`. A call that needs a gradient, belongs to a static graph or fails is passed to Paddle.
inline PyObject* run_op(PyObject* paddles, PyObject* arguments) {
  try {
    const auto op = kDirectOps.at(text_in(usual(PyTuple_GetItem(arguments, 0))));
    if (!(was_true(PyObject_CallNoArgs(PyTuple_GetItem(paddles, 1))) && any_trains(arguments))) {
      const Tensors results = op(arguments);
      PyObject* const list = usual(PyList_New(results.size()));
      for (size_t i = 0; i < results.size(); ++i)
        PyList_SetItem(list, i, paddle::pybind::ToPyObject(results[i], false));
      return list;
    }
  } catch (...) {
    PyErr_Clear();
  }
  return PyObject_Call(PyTuple_GetItem(paddles, 0), arguments, nullptr);
}

}  // namespace pf::python
