"""`Family` describes a decoder family: how its config maps to a `DecoderSpec`, and its weight names."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from paddle_fusion.core.config import Config

PRE_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
HEAD_NORMS = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
SILU = {"hidden_act": ("silu", "swish")}


@dataclass(frozen=True)
class ExpertLayout:
    """One layer's experts, under its `mlp`. `routing` has the options of `FusedMoE`."""

    count: int
    widths: Sequence[int]  # of the experts for text, and of those for images if there are any
    routing: Mapping[str, Any]
    shared_width: int = 0
    bias: str | None = None  # the name of what shifts the choice
    routers: Sequence[str] = ("gate.weight",)
    router_is_transposed: bool = True  # [experts, hidden], as a Linear is stored


def _biased_by_flags(config: Config) -> list[str]:
    flags = {"qkv": "attention_bias", "out": "attention_bias", "mlp": "mlp_bias"}
    return [part for part, flag in flags.items() if config.get(flag)]


@dataclass(frozen=True)
class Family:
    model_types: Sequence[str]
    defaults: Config  # of the fields that a config may omit; other sizes must be there
    supported: Mapping[str, Sequence[Any]] = field(default_factory=lambda: SILU)
    # From `LayerWeights`' names to the checkpoint's.
    norms: Mapping[str, str] = field(default_factory=lambda: PRE_NORMS)
    activation: str = "swiglu"
    interleaved: bool = False
    spec: Callable[[Config], Mapping[str, Any]] = lambda config: {}  # what it adds to the spec
    has_window: Callable[[Config], bool] = lambda config: False  # whether it obeys `sliding_window`
    is_sliding: Callable[[Config, int], bool] = lambda config, layer: True  # where there is no `layer_types`
    biased: Callable[[Config], Sequence[str]] = _biased_by_flags  # which of "qkv", "out" and "mlp"
    experts: Callable[[Config, int], ExpertLayout | None] = lambda config, layer: None
