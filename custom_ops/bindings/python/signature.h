// The key under which dispatch caches a decision: `_signature` in paddle_fusion/core/dispatch.py, as bytes.
#pragma once

#include <cstring>
#include <optional>

#include "bindings/python/tensors.h"

namespace pf::python {

class Signature {
 public:
  Signature() {}

  // None if an argument is of a type that only the Python form describes, or there are very many.
  Owned of(PyObject* forced_backend, PyObject* arguments) {
    try {
      if (!describe(forced_backend) || !describe(arguments) || size_ > sizeof key_) return none();
    } catch (const PythonError&) {  // validation will name the argument
      PyErr_Clear();
      return none();
    }
    return own(PyBytes_FromStringAndSize(key_, size_));
  }

  // x as it was read for the key, if it is one of the first CPU tensors.
  const Tensor* find(PyObject* x) const {
    for (int i = 0; i < kept_; ++i) {
      if (tensors_[i].handle == x) return &tensors_[i];
    }
    return nullptr;
  }

  // One of them that has this shape.
  const Tensor* find(const Shape& shape) const {
    for (int i = 0; i < kept_; ++i) {
      if (tensors_[i].shape == shape) return &tensors_[i];
    }
    return nullptr;
  }

 private:
  static constexpr int kMaxNesting = 3;  // the arguments, a tuple of weights, one weight
  static constexpr int kMaxKept = 12;

  bool describe(PyObject* x, int nesting = 0) {
    if (x == Py_None || x == Py_True || x == Py_False) {
      append(x == Py_None ? 'N' : x == Py_True ? 'T' : 'F');
    } else if (PyFloat_CheckExact(x)) {
      append('f', PyFloat_AsDouble(x));
    } else if (PyLong_CheckExact(x)) {
      int overflow;
      append('i', PyLong_AsLongLongAndOverflow(x, &overflow));
      return !overflow;
    } else if (PyUnicode_CheckExact(x)) {
      append_text(to_text(x));
    } else if (PyTuple_Check(x)) {
      return nesting < kMaxNesting && describe_items(x, nesting + 1);
    } else {
      return paddle_.is_dense_tensor(x) && describe_tensor(x);
    }
    return true;
  }

  bool describe_items(PyObject* tuple, int nesting) {
    Items items(tuple);
    append('(', int32_t(items.size()));
    while (!items.done()) {
      if (!describe(items.next(), nesting)) return false;
    }
    return true;
  }

  bool describe_tensor(PyObject* x) {
    const Owned device = paddle_.device_of(x);
    const Tensor tensor = paddle_.describe(x, !device);
    if (!device && kept_ < kMaxKept) tensors_[kept_++] = tensor;
    const bool trains = !paddle_.stops_gradient(x) && is_grad_enabled();
    append('x', char(tensor.array.dtype), trains, char(tensor.shape.rank()));
    append_bytes(tensor.shape.begin(), tensor.shape.rank() * sizeof(int64_t));
    append_text(device ? to_text(device.get()) : "");
    return tensor.array.dtype != DType::kOther;
  }

  // Asked only if some tensor trains: it takes as long as describing one.
  bool is_grad_enabled() {
    if (!grad_enabled_) grad_enabled_ = paddle_.is_grad_enabled();
    return *grad_enabled_;
  }

  void append_bytes(const void* data, size_t size) {
    if (size_ + size <= sizeof key_) std::memcpy(key_ + size_, data, size);
    size_ += size;
  }
  template <class... Values>
  void append(Values... values) {
    (append_bytes(&values, sizeof values), ...);
  }
  void append_text(std::string_view text) {
    append('s', int32_t(text.size()));
    append_bytes(text.data(), text.size());
  }

  const Framework& paddle_ = framework();
  std::optional<bool> grad_enabled_;
  char key_[2048];
  size_t size_ = 0;
  union {
    Tensor tensors_[kMaxKept];  // left uninitialised
  };
  int kept_ = 0;
};

}  // namespace pf::python
