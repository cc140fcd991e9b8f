"""Our own CUDA kernels, for what Paddle's GPU ops leave out. Attention stays with Paddle."""

from __future__ import annotations

import paddle

from paddle_fusion.backends import native_ops
from paddle_fusion.backends.vendor.limits import capability_of
from paddle_fusion.core.kernel import Constraint, no_gradient, require
from paddle_fusion.native import loader, toolchain

_OLDEST = divmod(toolchain.CUDA_ARCHITECTURES[0], 10)

_COMMON: tuple[Constraint, ...] = (
    lambda _: loader.cuda_failure(),
    require(lambda _: paddle.in_dynamic_mode(), "a static graph gets portable ops, not CUDA kernels"),
    require(
        lambda call: capability_of(next(call.tensors())[1]) >= _OLDEST,
        f"the card's compute capability is below {_OLDEST[0]}.{_OLDEST[1]}",
    ),
)

_LIMITS: dict[str, tuple[Constraint, ...]] = {
    "rms_norm": (),
    "add_rms_norm": (),
    "swiglu": (),
    "geglu": (),
    "rope": (no_gradient("cos", "sin"),),
    "rope_qkv": (no_gradient("cos", "sin", "key_cos", "key_sin"),),
    "rope_append": (),
    "repetition_penalty": (no_gradient(),),
    "repetition_penalty_": (no_gradient(),),
}

KERNELS = {name: native_ops.kernel(name, *_COMMON, *limits) for name, limits in _LIMITS.items()}
