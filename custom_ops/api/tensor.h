// A framework's tensor, as a binding describes it to an operator.
#pragma once

#include "api/shape.h"

namespace pf {

struct Tensor {
  const void* handle = nullptr;  // the binding's own; null for an absent tensor
  Array array;                   // null if there are no elements
  Shape shape;
  bool contiguous = true;
  Shape strides;  // in elements; read only if not contiguous

  explicit operator bool() const { return handle != nullptr; }
  int64_t bytes() const { return shape.elements() * size_of(array.dtype); }

  void set_strides(const Shape& given) {
    strides = given;
    int64_t expected = 1;
    for (int axis = shape.rank() - 1; axis >= 0 && !shape.is_empty(); --axis) {
      contiguous &= shape[axis] == 1 || strides[axis] == expected;
      expected *= shape[axis];
    }
  }
};

// A tensor that the operator writes into.
struct InPlace : Tensor {};

// The gradient of an output. It is absent if the loss does not use that output.
struct Gradient : Tensor {};

inline const Shape& shape_of(const char* name, const Tensor& x, int min_rank, int max_rank = kMaxRank) {
  require(bool(x), name, " is missing");
  require(min_rank <= x.shape.rank() && x.shape.rank() <= max_rank, name, " has shape ", x.shape,
          "; expected rank ", min_rank, " to ", max_rank);
  return x.shape;
}

// For contiguous tensors.
inline bool overlap(const Tensor& a, const Tensor& b) {
  const auto a_begin = reinterpret_cast<uintptr_t>(a.array.data);
  const auto b_begin = reinterpret_cast<uintptr_t>(b.array.data);
  return a_begin < b_begin + b.bytes() && b_begin < a_begin + a.bytes();
}

}  // namespace pf
