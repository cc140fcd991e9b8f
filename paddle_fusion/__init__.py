"""Fused operators for PaddlePaddle vision-language models, with the same semantics on every device."""

from importlib.util import find_spec as _find_spec

if _find_spec("paddle") is None:
    raise ImportError(
        "paddle_fusion needs PaddlePaddle 3.0 or later: `pip install paddlepaddle` for a CPU, "
        "or your device's own build (paddlepaddle-gpu, paddlepaddle-xpu)"
    )

from paddle_fusion import distributed, documents, engine, fusion_ops, models, nn, rotary
from paddle_fusion.backends import PRIORITY as _PRIORITY
from paddle_fusion.core.device import apply_device_variable as _apply_device_variable
from paddle_fusion.core.device import get_env_device
from paddle_fusion.core.dispatch import apply_backend_variable as _apply_backend_variable
from paddle_fusion.core.dispatch import explain, record_backends, use_backend
from paddle_fusion.core.dispatch import register_backends as _register_backends
from paddle_fusion.core.threads import apply_threads_variable as _apply_threads_variable
from paddle_fusion.core.threads import get_num_threads, set_num_threads
from paddle_fusion.core.version import __version__
from paddle_fusion.fusion_ops import (
    flash_attention,
    fused_rotary_position_embedding,
    fusion_flash_attention,
    fusion_rms_norm,
    fusion_rope,
    rms_norm_fused,
)
from paddle_fusion.integrations.patching import load, patch, unpatch
from paddle_fusion.native.custom_ops import register as _register_custom_ops
from paddle_fusion.native.loader import apply_isa_variable as _apply_isa_variable
from paddle_fusion.nn.merge import merge_gate_up, merge_qkv
from paddle_fusion.ops.activation import bias_act, geglu, swiglu
from paddle_fusion.ops.attention import attention, attention_varlen
from paddle_fusion.ops.convolution import causal_conv1d
from paddle_fusion.ops.cross_entropy import linear_cross_entropy
from paddle_fusion.ops.delta_rule import gated_delta_rule
from paddle_fusion.ops.moe import moe_route
from paddle_fusion.ops.norm import add_layer_norm, add_rms_norm, gated_rms_norm, layer_norm, rms_norm
from paddle_fusion.ops.paged import paged_attention
from paddle_fusion.ops.penalty import repetition_penalty, repetition_penalty_
from paddle_fusion.ops.rope import rope, rope_qkv
from paddle_fusion.ops.sample import sample
from paddle_fusion.ops.softmax import masked_softmax, masked_softmax_

_register_backends(_PRIORITY)
_apply_backend_variable()
_apply_isa_variable()
_apply_device_variable()
_apply_threads_variable()
_register_custom_ops()  # now, so that an exported program finds its ops

__all__ = [
    "__version__",
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "attention_varlen",
    "bias_act",
    "causal_conv1d",
    "distributed",
    "documents",
    "engine",
    "explain",
    "flash_attention",
    "fused_rotary_position_embedding",
    "fusion_flash_attention",
    "fusion_ops",
    "fusion_rms_norm",
    "fusion_rope",
    "gated_delta_rule",
    "gated_rms_norm",
    "geglu",
    "get_env_device",
    "get_num_threads",
    "layer_norm",
    "linear_cross_entropy",
    "load",
    "masked_softmax",
    "masked_softmax_",
    "merge_gate_up",
    "merge_qkv",
    "models",
    "moe_route",
    "nn",
    "paged_attention",
    "patch",
    "record_backends",
    "repetition_penalty",
    "repetition_penalty_",
    "rms_norm",
    "rms_norm_fused",
    "rope",
    "rope_qkv",
    "rotary",
    "sample",
    "set_num_threads",
    "swiglu",
    "unpatch",
    "use_backend",
]
