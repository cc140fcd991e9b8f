// The custom ops for masked softmax.
#pragma once

#include "api/softmax.h"
#include "bindings/paddle/registry.h"

PD_BUILD_OP(paddle_fusion_masked_softmax)
    .Inputs({"X", Optional("Mask")})
    .Outputs({"Out"})
    .Attrs({"scale: float"})
    .SetKernelFn(kernel<pf::MaskedSoftmax>)
    .PF_OUTPUTS_LIKE_INPUTS(0);

PD_BUILD_OP(paddle_fusion_masked_softmax_inplace)
    .Inputs({"X", Optional("Mask")})
    .Outputs({"Out"})
    .Attrs({"scale: float"})
    .SetInplaceMap({{"X", "Out"}})
    .SetKernelFn(kernel<pf::MaskedSoftmaxInPlace>);
