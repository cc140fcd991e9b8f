// The custom ops for the repetition penalty.
#pragma once

#include "api/penalty.h"
#include "bindings/paddle/registry.h"

PD_BUILD_OP(paddle_fusion_repetition_penalty)
    .Inputs({"Logits", "Ids"})
    .Outputs({"Out"})
    .Attrs({"penalty: float"})
    .SetKernelFn(kernel<pf::RepetitionPenalty>)
    .PF_OUTPUTS_LIKE_INPUTS(0);

PD_BUILD_OP(paddle_fusion_repetition_penalty_inplace)
    .Inputs({"Logits", "Ids"})
    .Outputs({"Out"})
    .Attrs({"penalty: float"})
    .SetInplaceMap({{"Logits", "Out"}})
    .SetKernelFn(kernel<pf::RepetitionPenaltyInPlace>);
