// Making a view contiguous. Paddle's own `contiguous` would cut the caller's view off from its base.
#pragma once

#include <cstring>

#include "api/tensor.h"

namespace pf::python {

template <class Element>
void gather_row(const void* from, int64_t stride, int64_t length, void* to) {
  for (int64_t i = 0; i < length; ++i)
    static_cast<Element*>(to)[i] = static_cast<const Element*>(from)[i * stride];
}

inline void copy_row(Array from, int64_t stride, int64_t length, Array to) {
  const int64_t bytes = size_of(from.dtype);
  if (stride == 1) {
    std::memcpy(to.data, from.data, length * bytes);
  } else if (bytes == 1) {
    gather_row<uint8_t>(from.data, stride, length, to.data);
  } else if (bytes == 2) {
    gather_row<uint16_t>(from.data, stride, length, to.data);
  } else if (bytes == 4) {
    gather_row<uint32_t>(from.data, stride, length, to.data);
  } else {
    gather_row<uint64_t>(from.data, stride, length, to.data);
  }
}

inline void copy_contiguously(const Tensor& x, Array to) {
  if (x.shape.is_empty()) return;
  if (x.contiguous) return copy_row(x.array, 1, x.shape.elements(), to);
  const int last = x.shape.rank() - 1;
  for (int64_t row = 0, rows = x.shape.rows(); row < rows; ++row) {
    int64_t offset = 0, rest = row;
    for (int axis = last - 1; axis >= 0; --axis) {
      offset += rest % x.shape[axis] * x.strides[axis];
      rest /= x.shape[axis];
    }
    copy_row(x.array + offset, x.strides[last], x.shape[last], to + row * x.shape[last]);
  }
}

}  // namespace pf::python
