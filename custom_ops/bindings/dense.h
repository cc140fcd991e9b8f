// A tensor's fields, read inline. Each accessor of paddle::Tensor is a chain of calls into Paddle's
// libraries, whose code a decoder's weights have just pushed out of the caches.
#pragma once

#include "paddle/extension.h"

// With this macro the header would need cuBLAS's and cuDNN's. The class is the same without it.
#pragma push_macro("PADDLE_WITH_CUDA")
#undef PADDLE_WITH_CUDA
#include "paddle/phi/core/dense_tensor.h"
#pragma pop_macro("PADDLE_WITH_CUDA")

namespace pf {

// Null if x is undefined, sparse or distributed.
inline const phi::DenseTensor* dense(const paddle::Tensor& x) {
  const phi::TensorBase* const impl = x.impl().get();
  return impl && typeid(*impl) == typeid(phi::DenseTensor) ? static_cast<const phi::DenseTensor*>(impl)
                                                           : nullptr;
}

inline bool is_contiguous(const phi::DenseTensorMeta& x) {
  if (x.strides.size() != x.dims.size()) return x.is_contiguous();
  int64_t stride = 1;
  for (int i = x.dims.size(); i-- > 0; stride *= x.dims[i]) {
    if (x.strides[i] != stride) return x.is_contiguous();  // Paddle has its own rules for empty tensors
  }
  return true;
}

}  // namespace pf
