"""The backends, in the order in which dispatch tries them."""

from paddle_fusion.backends import (
    cpu,
    cuda,
    cuda_like,
    fallback,
    gcu,
    incubate,
    intel_hpu,
    memory_efficient,
    mlu,
    npu,
    paddlenlp,
)

PRIORITY = (
    cpu.BACKEND,
    cuda.BACKEND,
    paddlenlp.FUSED_LN,
    paddlenlp.FAST_LN,
    incubate.BACKEND,
    memory_efficient.BACKEND,
    npu.BACKEND,
    mlu.BACKEND,
    gcu.BACKEND,
    intel_hpu.BACKEND,
    cuda_like.METAX,
    cuda_like.ILUVATAR,
    fallback.BACKEND,
)
