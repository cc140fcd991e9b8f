"""The backends, in the order in which dispatch tries them."""

from paddle_fusion.backends import (
    cpu,
    cuda,
    fallback,
    fast_ln,
    fused_ln,
    gcu,
    iluvatar_gpu,
    incubate,
    intel_hpu,
    memory_efficient,
    metax_gpu,
    mlu,
    npu,
)

PRIORITY = (
    cpu.BACKEND,
    cuda.BACKEND,
    fused_ln.BACKEND,
    fast_ln.BACKEND,
    incubate.BACKEND,
    memory_efficient.BACKEND,
    npu.BACKEND,
    mlu.BACKEND,
    gcu.BACKEND,
    intel_hpu.BACKEND,
    metax_gpu.BACKEND,
    iluvatar_gpu.BACKEND,
    fallback.BACKEND,
)
