"""`DecoderSpec`: a decoder's architecture and hyperparameters, without its weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from paddle_fusion.core import checks
from paddle_fusion.engine.families.reading import decoder_config, spec_fields
from paddle_fusion.ops.attention_options import check_heads
from paddle_fusion.rotary.embedding import RotaryEmbedding


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    """Each layer is x += out(attention(rms_norm(x))), then x += mlp(rms_norm(x)), and as its weights add.

    `rope` holds the arguments of `RotaryEmbedding`. `windows` has, for each layer, the number of keys that a
    query sees before its own, or None for all. `max_length` is the most tokens in a prompt and its answer.
    With `grouped_qkv` the projection gives [q | k | v] for each key head in turn. The token `padding_id` is
    embedded as zeros, as in Paddle's `Embedding`.

    For Gemma: every norm multiplies by weight + `weight_offset`; ids are embedded times `embedding_scale`;
    `logit_softcap` caps the logits; and layers with a window rotate by `window_rope`, if there is one.
    """

    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_length: int
    rope: Mapping[str, Any]
    norm_eps: float = 1e-6
    scale: float | None = None
    softcap: float | None = None
    windows: Sequence[int | None] | None = None
    grouped_qkv: bool = False
    padding_id: int | None = None
    last_norm_eps: float | None = None  # if it is not `norm_eps`
    weight_offset: float = 0.0
    embedding_scale: float = 1.0
    logit_softcap: float | None = None
    window_rope: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name in ("hidden_size", "num_heads", "num_kv_heads", "head_dim", "max_length"):
            checks.integer(name, getattr(self, name), 1)
        check_heads("the spec", self.num_heads, self.num_kv_heads)
        checks.number("norm_eps", self.norm_eps, 0)
        checks.number("last_norm_eps", self.last_norm_eps or 0, 0)
        checks.number("weight_offset", self.weight_offset)
        checks.number("embedding_scale", self.embedding_scale)
        if self.scale is not None:
            checks.number("scale", self.scale)
        for name in ("softcap", "logit_softcap"):
            if getattr(self, name) is not None:
                checks.number(name, getattr(self, name), 0, exclusive=True)
        checks.flag("grouped_qkv", self.grouped_qkv)
        if self.padding_id is not None:
            checks.integer("padding_id", self.padding_id)
        for window in self.windows or ():
            if window is not None:
                checks.integer("an entry of windows", window)
        for rope in (self.rope, self.window_rope or self.rope):
            if (rotated := RotaryEmbedding(**rope).dim) > self.head_dim:
                raise ValueError(f"rope turns {rotated} channels; expected at most head_dim, {self.head_dim}")
            if bool(rope.get("interleaved")) != bool(self.rope.get("interleaved")):
                raise ValueError("window_rope pairs other channels than rope; expected one `interleaved`")

    @classmethod
    def from_config(cls, config: object) -> DecoderSpec:
        """Reads the config, dict or object, of any family in `engine.families`."""
        return cls(**spec_fields(*decoder_config(config)))
