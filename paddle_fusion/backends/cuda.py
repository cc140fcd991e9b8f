"""Our own CUDA kernels, for what Paddle's GPU ops leave out. Dense attention stays with Paddle."""

from __future__ import annotations

import os

import paddle

from paddle_fusion.backends.native import native_kernel
from paddle_fusion.backends.vendor.constraints import capability_of
from paddle_fusion.core.kernel import Backend, Constraint, Kernel, require
from paddle_fusion.native import custom_ops
from paddle_fusion.ops.activation import GeGLU, SwiGLU
from paddle_fusion.ops.cache import RopeAppend
from paddle_fusion.ops.norm import AddRMSNorm, RMSNorm
from paddle_fusion.ops.paged import PagedAttention
from paddle_fusion.ops.penalty import RepetitionPenalty, RepetitionPenaltyInPlace
from paddle_fusion.ops.rope import Rope, RopeQKV

_OLDEST = (7, 5)  # of the architectures in custom_ops/bindings/paddle/gpu/CMakeLists.txt
_MAX_NORMED_HEAD_DIM = 256  # a block of custom_ops/cuda/rope.h holds a whole head
_MAX_QUERIES_PER_ROW = 16  # on average: each query reads its keys anew, which does not suit a prefill

_NORMED_HEAD_FITS = require(
    lambda call: all(x.shape[0] <= _MAX_NORMED_HEAD_DIM for _, x in call.tensors("q_norm", "k_norm")),
    f"the kernel normalises heads of at most {_MAX_NORMED_HEAD_DIM}",
)
_DECODING = require(
    lambda call: call.q.shape[0] <= _MAX_QUERIES_PER_ROW * call.page_table.shape[0],
    f"the kernel is for decoding, and there are over {_MAX_QUERIES_PER_ROW} queries to a row",
)

_OPERATORS: dict[type, tuple[Constraint, ...]] = {
    RMSNorm: (),
    AddRMSNorm: (),
    SwiGLU: (),
    GeGLU: (),
    Rope: (),
    RopeQKV: (_NORMED_HEAD_FITS,),
    RopeAppend: (_NORMED_HEAD_FITS,),
    PagedAttention: (_DECODING,),
    RepetitionPenalty: (),
    RepetitionPenaltyInPlace: (),
}


def _kernel(operator: type, *own: Constraint) -> Kernel:
    return native_kernel(
        operator,
        require(lambda _: paddle.in_dynamic_mode(), "a static graph gets portable ops, not CUDA kernels"),
        require(
            lambda call: capability_of(call.tensors()[0][1]) >= _OLDEST,
            f"the card's compute capability is below {_OLDEST[0]}.{_OLDEST[1]}",
        ),
        *own,
        lambda _: custom_ops.cuda_failure(),  # after those, since it may run nvcc
    )


def is_enabled() -> bool:
    """The kernels have not run on a GPU, so they serve only when asked for: see docs/cuda.md."""
    setting = os.environ.get("PADDLE_FUSION_CUDA", "")
    if (word := setting.strip().lower()) not in ("1", "true", "on", "yes", "", "0", "false", "off", "no"):
        raise ValueError(f"PADDLE_FUSION_CUDA is {setting!r}; expected 1 or 0")
    return word in ("1", "true", "on", "yes")


BACKEND = Backend("cuda", ("gpu",), {op: _kernel(op, *own) for op, own in _OPERATORS.items()}, is_enabled())
