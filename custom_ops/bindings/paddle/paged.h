// The custom op for attention over a paged cache.
#pragma once

#include "api/paged.h"
#include "bindings/paddle/registry.h"

PD_BUILD_OP(paddle_fusion_paged_attention)
    .Inputs({"Q", "KPages", "VPages", "PageTable", "KvLengths", Optional("QueryOffsets")})
    .Outputs({"Out"})
    .Attrs({"left: int64_t", "right: int64_t", "scale: float", "softcap: float"})
    .SetKernelFn(kernel<pf::PagedAttention>)
    .PF_OUTPUTS_LIKE_INPUTS(0);
