// Masked softmax, to a new tensor or in place.
#pragma once

#include "bindings/launch.h"
#include "bindings/registry.h"

namespace pf::bindings {

inline Tensors softmax(const Tensor& x, const MaybeTensor& mask, float scale, bool in_place) {
  Call call(x);
  const Shape shape = shape_of("x", x, 1);
  SoftmaxArgs a{call.read("x", x, shape)};
  a.mask = read_mask(call, mask, shape, a.mask_strides);
  a.out = in_place ? a.x : call.make(shape, a.x.dtype);
  a.rank = shape.size(), a.scale = scale;
  std::copy(shape.begin(), shape.end(), a.shape);
  return launch(call, a);
}

inline Tensors masked_softmax(const Tensor& x, const MaybeTensor& mask, float scale) {
  return softmax(x, mask, scale, false);
}
inline void masked_softmax_inplace(Tensor& x, const MaybeTensor& mask, float scale) {
  softmax(x, mask, scale, true);
}

}  // namespace pf::bindings

PD_BUILD_OP(paddle_fusion_masked_softmax)
    .Inputs({"X", Optional("Mask")})
    .Outputs({"Out"})
    .Attrs({"scale: float"})
    .SetKernelFn(PD_KERNEL(masked_softmax))
    .PF_OUTPUTS_LIKE_INPUTS(0);

PD_BUILD_OP(paddle_fusion_masked_softmax_inplace)
    .Inputs({"X", Optional("Mask")})
    .Outputs({"Out"})
    .Attrs({"scale: float"})
    .SetInplaceMap({{"X", "Out"}})
    .SetKernelFn(PD_KERNEL(masked_softmax_inplace));
