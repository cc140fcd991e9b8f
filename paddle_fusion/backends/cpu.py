"""Our own vectorised, threaded CPU kernels."""

from __future__ import annotations

from paddle_fusion.backends import native_ops
from paddle_fusion.core.kernel import Constraint, dtypes, no_gradient, require
from paddle_fusion.core.tensors import needs_gradient
from paddle_fusion.native import loader

_MAX_HEAD_DIM = 256  # kMaxHeadDim in custom_ops/args.h


def _head_dim_of(name: str) -> Constraint:
    reason = f"the head size is unknown or above {_MAX_HEAD_DIM}"
    return require(lambda call: 0 <= getattr(call, name).shape[-1] <= _MAX_HEAD_DIM, reason)


_FLOAT32_SCALES = dtypes("float32", of=("scales",))
_PLAIN_IF_TRAINED = require(
    lambda call: (
        (len(call.weight.shape) == 2 and call.scales is None) or not needs_gradient(call.weight, call.bias)
    ),
    "a packed layer has no gradient for its weight or bias",
)
_GATE_IN_TWO = require(
    lambda call: call.activation != "swiglu" or len(call.weights) == 2 or len(call.weights[0].shape) == 2,
    "a packed [gate | up] weight cannot be split",
)

_LIMITS: dict[str, tuple[Constraint, ...]] = {
    "rms_norm": (),
    "add_rms_norm": (),
    "layer_norm": (),
    "add_layer_norm": (),
    "swiglu": (),
    "geglu": (),
    "bias_act": (),
    "rope": (no_gradient("cos", "sin"),),
    "rope_qkv": (no_gradient("cos", "sin", "key_cos", "key_sin"),),
    "rope_append": (),
    "attention": (_head_dim_of("q"), no_gradient("mask")),
    "attention_varlen": (_head_dim_of("q"),),
    "cached_attention": (_head_dim_of("q"), no_gradient()),
    "append_attention": (_head_dim_of("keys"), no_gradient()),
    "masked_softmax": (no_gradient(),),
    "masked_softmax_": (no_gradient(),),
    "repetition_penalty": (no_gradient(),),
    "repetition_penalty_": (no_gradient(),),
    "matmul": (_FLOAT32_SCALES, _PLAIN_IF_TRAINED, no_gradient("scales")),
    "linear": (_FLOAT32_SCALES, _GATE_IN_TWO, no_gradient()),
    "normed_linear": (_FLOAT32_SCALES, _GATE_IN_TWO, no_gradient()),
    "linear_cross_entropy": (),
}

KERNELS = {
    name: native_ops.kernel(name, lambda _: loader.failure(), *limits) for name, limits in _LIMITS.items()
}
