// Masked softmax.
#pragma once

#include "api/layout.h"

namespace pf {

// out = softmax(x * scale + mask) over the last axis; out may be x
struct SoftmaxArgs {
  Array x, mask, out;
  int32_t rank;
  int64_t shape[kMaxRank], mask_strides[kMaxRank];
  float scale;
};

// Launches with x and out given.
inline void run_softmax(Context& context, SoftmaxArgs a, const Shape& shape, const Tensor& mask,
                        float scale) {
  a.mask = read_mask(context, mask, shape, a.mask_strides);
  a.rank = shape.rank();
  std::copy(shape.begin(), shape.end(), a.shape);
  a.scale = scale;
  if (!shape.is_empty()) context.launch(&a);
}

struct MaskedSoftmax {
  Tensor x, mask;
  float scale;

  void run(Context& context) const {
    SoftmaxArgs a{};
    a.x = context.read("x", x, shape_of("x", x, 1));
    a.out = context.output(x.shape, a.x.dtype);
    run_softmax(context, a, x.shape, mask, scale);
  }
};

struct MaskedSoftmaxInPlace {
  InPlace x;
  Tensor mask;
  float scale;

  void run(Context& context) const {
    SoftmaxArgs a{};
    a.x = a.out = context.modify("x", x, shape_of("x", x, 1));
    run_softmax(context, a, x.shape, mask, scale);
  }
};

}  // namespace pf
