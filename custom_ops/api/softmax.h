// Masked softmax.
#pragma once

#include "api/array.h"

namespace pf {

// out = softmax(x * scale + mask) over the last axis; out may be x
struct SoftmaxArgs {
  Array x, mask, out;
  int32_t rank;
  int64_t shape[kMaxRank], mask_strides[kMaxRank];
  float scale;
};

}  // namespace pf
