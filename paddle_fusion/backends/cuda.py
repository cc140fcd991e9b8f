"""Our own CUDA kernels, for what Paddle's GPU ops leave out. Attention stays with Paddle."""

from __future__ import annotations

import os

import paddle

from paddle_fusion.backends.native import native_kernel
from paddle_fusion.backends.vendor.constraints import capability_of
from paddle_fusion.core.kernel import Backend, Constraint, require
from paddle_fusion.native import custom_ops
from paddle_fusion.ops.activation import GeGLU, SwiGLU
from paddle_fusion.ops.cache import RopeAppend
from paddle_fusion.ops.norm import AddRMSNorm, RMSNorm
from paddle_fusion.ops.penalty import RepetitionPenalty, RepetitionPenaltyInPlace
from paddle_fusion.ops.rope import Rope, RopeQKV

_OLDEST = (7, 5)  # of the architectures in custom_ops/bindings/paddle/CMakeLists.txt

_OPERATORS = (
    RMSNorm,
    AddRMSNorm,
    SwiGLU,
    GeGLU,
    Rope,
    RopeQKV,
    RopeAppend,
    RepetitionPenalty,
    RepetitionPenaltyInPlace,
)
_CONSTRAINTS: tuple[Constraint, ...] = (
    lambda _: custom_ops.cuda_failure(),
    require(lambda _: paddle.in_dynamic_mode(), "a static graph gets portable ops, not CUDA kernels"),
    require(
        lambda call: capability_of(call.tensors()[0][1]) >= _OLDEST,
        f"the card's compute capability is below {_OLDEST[0]}.{_OLDEST[1]}",
    ),
)


def is_enabled() -> bool:
    """The kernels have not run on a GPU, so they serve only when asked for: see docs/cuda.md."""
    setting = os.environ.get("PADDLE_FUSION_CUDA", "")
    if (word := setting.strip().lower()) not in ("1", "true", "on", "yes", "", "0", "false", "off", "no"):
        raise ValueError(f"PADDLE_FUSION_CUDA is {setting!r}; expected 1 or 0")
    return word in ("1", "true", "on", "yes")


BACKEND = Backend("cuda", ("gpu",), {op: native_kernel(op, *_CONSTRAINTS) for op in _OPERATORS}, is_enabled())
