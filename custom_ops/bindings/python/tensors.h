// Reading and making Paddle's tensors through their Python interface alone.
//
// From Paddle 3.3 inputs are read through DLPack's exchange API. Outputs never go through DLPack: Paddle
// frees imported tensors under one lock, so exporting such an output and importing it again would deadlock on
// release.
#pragma once

#include <dlpack/dlpack.h>

#include <vector>

#include "api/tensor.h"
#include "bindings/python/object.h"
#include "cpu/runtime/memory.h"

namespace pf::python {

// One of Tensor's built-in methods that takes no argument. Calling its C function skips the making of an
// argument tuple and a bound method, which take longer than any of these methods do.
class Method {
 public:
  explicit Method(PyObject* bound)
      : function_(reinterpret_cast<PyCFunctionWithKeywords>(
            reinterpret_cast<void*>(PyCFunction_GetFunction(bound)))) {
    if (!function_) throw PythonError{};
    require(PyCFunction_GetFlags(bound) == (METH_VARARGS | METH_KEYWORDS),
            "a Tensor method has changed its form");
  }

  Owned operator()(PyObject* tensor) const { return own(function_(tensor, no_arguments_, nullptr)); }
  bool holds(PyObject* tensor) const { return (*this)(tensor).get() == Py_True; }

 private:
  const PyCFunctionWithKeywords function_;
  PyObject* const no_arguments_ = own(PyTuple_New(0)).release();
};

// What paddle_fusion/native/framework.py provides, by the same names. It lives as long as the process.
class Framework {
 public:
  explicit Framework(PyObject* module) : module_(module) {
    for (Items known(get("KNOWN_DTYPES")); !known.done();) {
      Items pair(known.next());
      PyObject* const dtype = pair.next();
      known_dtypes_.push_back(
          {Py_TYPE(dtype), number_of(dtype), static_cast<DType>(to_integer(pair.next()))});
    }
    constexpr char kCapsuleName[] = "dlpack_exchange_api";
    if (PyObject* const capsule = get("EXCHANGE_API"); PyCapsule_IsValid(capsule, kCapsuleName)) {
      const auto* api = static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule, kCapsuleName));
      if (api->header.version.major == DLPACK_MAJOR_VERSION) borrow_ = api->dltensor_from_py_object_no_sync;
    }
  }

  bool is_grad_enabled() const { return call(is_grad_enabled_).get() == Py_True; }
  bool is_main_thread() const { return PyThread_get_thread_ident() == main_thread_; }
  bool stops_gradient(PyObject* x) const { return attribute(x, stop_gradient_).get() == Py_True; }
  bool is_dense_tensor(PyObject* x) const {
    return PyObject_TypeCheck(x, tensor_type_) && is_dense_.holds(x);
  }
  // Null on the CPU; else the place's name.
  Owned device_of(PyObject* x) const {
    if (only_cpu_exists_) return nullptr;
    Owned place = attribute(x, place_);
    return to_text(place.get()) == "Place(cpu)" ? nullptr : std::move(place);
  }

  // A dense tensor's shape and dtype and, `on_host`, its pointer and strides.
  Tensor describe(PyObject* x, bool on_host) const {
    Tensor tensor;
    tensor.handle = x;
    if (borrow_ && on_host && is_initialized_.holds(x)) {
      DLTensor view;
      checked(borrow_(x, &view));
      tensor.shape = Shape(view.shape, view.ndim);
      tensor.array = {tensor.shape.is_empty() ? nullptr : view.data, dtype_of(view.dtype)};
      tensor.set_strides(Shape(view.strides, view.ndim));
      return tensor;
    }
    tensor.shape = sizes_in(attribute(x, shape_).get());
    tensor.array.dtype = dtype_of(attribute(x, dtype_).get());
    if (on_host && !tensor.shape.is_empty()) {
      tensor.array.data = address_of(x);
      if (!is_contiguous_.holds(x)) tensor.set_strides(sizes_in(attribute(x, strides_).get()));
    }
    return tensor;
  }

  // Paddle's autograd compares this count to learn that a saved tensor has been overwritten.
  void note_write(PyObject* x) const { bump_inplace_version_(x); }

  // A new, uninitialised tensor, and its elements. Paddle is quicker if it can copy the shape from `like`.
  Owned empty(const Shape& shape, DType dtype, const Tensor* like, void** data) const {
    const int64_t bytes = shape.elements() * size_of(dtype);
    if (bytes >= kMinPooledBytes) return pooled(shape, dtype, bytes, data);
    PyObject* const paddle_dtype = PyTuple_GetItem(dtypes_, static_cast<int>(dtype));
    Owned tensor = like && like->array && like->contiguous
                       ? call(empty_like_, like->handle, paddle_dtype, cpu_)
                       : call(empty_, list_of(shape).get(), paddle_dtype, cpu_);
    *data = bytes ? address_of(tensor.get()) : nullptr;
    return tensor;
  }

 private:
  static Owned list_of(const Shape& shape) {
    Owned sizes = own(PyList_New(shape.rank()));
    for (int axis = 0; axis < shape.rank(); ++axis)
      PyList_SetItem(sizes.get(), axis, own(PyLong_FromLongLong(shape[axis])).release());
    return sizes;
  }

  Owned pooled(const Shape& shape, DType dtype, int64_t bytes, void** data) const {
    auto buffer = std::make_unique<cpu::Buffer>(bytes);
    *data = buffer->data();
    const Owned owner = own(PyCapsule_New(buffer.get(), nullptr, release_buffer));
    buffer.release();
    const Owned address = own(PyLong_FromVoidPtr(*data)),
                number = own(PyLong_FromLong(static_cast<int>(dtype)));
    return call(wrap_, owner.get(), address.get(), list_of(shape).get(), number.get());
  }

  // Paddle allocates a tensor in 1 microsecond, and wraps our memory in 3. But the C library hands large
  // freed blocks back to the system, and faulting 1 MiB in again takes over 100.
  static constexpr int64_t kMinPooledBytes = 1 << 20;

  struct KnownDType {
    PyTypeObject* enumeration;
    int64_t number;
    DType dtype;
  };

  static void release_buffer(PyObject* capsule) {
    delete static_cast<cpu::Buffer*>(PyCapsule_GetPointer(capsule, nullptr));
  }
  static PyObject* name(const char* text) { return own(PyUnicode_InternFromString(text)).release(); }
  static Owned attribute(PyObject* x, PyObject* name) { return own(PyObject_GetAttr(x, name)); }
  static int64_t number_of(PyObject* dtype) { return to_integer(own(PyNumber_Long(dtype)).get()); }

  static Shape sizes_in(PyObject* list) {
    int64_t sizes[kMaxRank];
    const Py_ssize_t rank = checked(PyList_Size(list));
    for (int axis = 0; axis < rank && axis < kMaxRank; ++axis)
      sizes[axis] = to_integer(PyList_GetItem(list, axis));
    return Shape(sizes, rank);
  }

  PyObject* get(const char* name) const { return own(PyObject_GetAttrString(module_, name)).release(); }

  static DType dtype_of(DLDataType type) {
    if (type.code == kDLFloat && type.bits == 32) return DType::kFloat32;
    if (type.code == kDLFloat && type.bits == 16) return DType::kFloat16;
    if (type.code == kDLBfloat) return DType::kBFloat16;
    if (type.code == kDLInt && type.bits == 8) return DType::kInt8;
    if (type.code == kDLInt && type.bits == 32) return DType::kInt32;
    if (type.code == kDLInt && type.bits == 64) return DType::kInt64;
    return type.code == kDLBool ? DType::kBool : DType::kOther;
  }

  DType dtype_of(PyObject* dtype) const {
    const int64_t number = number_of(dtype);
    for (const KnownDType& known : known_dtypes_) {
      if (known.number == number && known.enumeration == Py_TYPE(dtype)) return known.dtype;
    }
    return DType::kOther;
  }

  // Null for a tensor that has been cleared.
  void* address_of(PyObject* x) const {
    const Owned address = data_ptr_(x);
    return address.get() == Py_None ? nullptr : PyLong_AsVoidPtr(address.get());
  }

  PyObject* const module_;
  PyTypeObject* const tensor_type_ = reinterpret_cast<PyTypeObject*>(get("Tensor"));
  PyObject *const dtypes_ = get("DTYPES"), *const cpu_ = get("CPU");
  PyObject *const empty_ = get("empty"), *const empty_like_ = get("empty_like"), *const wrap_ = get("wrap");
  PyObject* const is_grad_enabled_ = get("is_grad_enabled");
  const Method is_dense_{get("is_dense")}, is_initialized_{get("is_initialized")};
  const Method is_contiguous_{get("is_contiguous")}, data_ptr_{get("data_ptr")};
  const Method bump_inplace_version_{get("bump_inplace_version")};
  PyObject *const shape_ = name("shape"), *const dtype_ = name("dtype"), *const strides_ = name("strides");
  PyObject *const place_ = name("_place_str"), *const stop_gradient_ = name("stop_gradient");
  const bool only_cpu_exists_ = to_bool(get("ONLY_CPU_EXISTS"));
  const unsigned long main_thread_ = PyLong_AsUnsignedLong(get("MAIN_THREAD"));
  std::vector<KnownDType> known_dtypes_;
  DLPackDLTensorFromPyObjectNoSync borrow_ = nullptr;
};

inline const Framework* the_framework = nullptr;

inline const Framework& framework() {
  require(the_framework, "use_framework has not been called");
  return *the_framework;
}

}  // namespace pf::python
