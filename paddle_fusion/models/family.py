"""A decoder family as data: how its config gives a `DecoderSpec`, and what its weights are called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from paddle_fusion.models.settings import Config

PRE_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
HEAD_NORMS = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
SILU = {"hidden_act": ("silu", "swish")}


@dataclass(frozen=True)
class Mixture:
    """One layer's experts, under its `mlp`. `routing` has the options of `FusedMoE`."""

    count: int
    widths: Sequence[int]  # of the experts for text, and of those for images if there are any
    routing: Mapping[str, Any]
    shared_width: int = 0
    bias: str | None = None  # the name of what shifts the choice
    routers: Sequence[str] = ("gate.weight",)
    router_is_transposed: bool = True  # [experts, hidden], as a Linear is stored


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
    is_sliding: Callable[[Config, int], bool] = lambda config, layer: False  # where there is no `layer_types`
    mixture: Callable[[Config, int], Mixture | None] = lambda config, layer: None
