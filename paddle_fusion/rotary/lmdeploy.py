"""An LMDeploy-compatible `build_rotary_embedding`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import Enum, auto
from typing import Any

from paddle_fusion.core import checks
from paddle_fusion.rotary.embedding import RotaryEmbedding
from paddle_fusion.rotary.scaling import yarn_magnitude


class RopeType(Enum):
    Default = auto()
    LinearScaling = auto()
    DynamicNTKScaling = auto()
    Llama3 = auto()
    Yarn = auto()
    LongRoPEScaling = auto()


@dataclass
class YarnParameters:
    beta_fast: float = 32
    beta_slow: float = 1
    mscale: float = 1
    mscale_all_dim: float = 0
    attention_factor: float | None = None
    truncate: bool = True


@dataclass
class LongRoPEScalingParameters:
    short_factor: Sequence[float]
    long_factor: Sequence[float]
    original_max_position_embeddings: int
    long_mscale: float | None = None
    short_mscale: float | None = None


@dataclass
class Llama3Parameters:
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


_RULES = {
    RopeType.Default: "linear",  # LMDeploy divides by the factor here too
    RopeType.LinearScaling: "linear",
    RopeType.DynamicNTKScaling: "dynamic",
    RopeType.Llama3: "llama3",
    RopeType.Yarn: "yarn",
    RopeType.LongRoPEScaling: "longrope",
}


def build_rotary_embedding(
    dim: int,
    max_position_embeddings: int = 2048,
    base: float = 10000,
    scaling_factor: float = 1.0,
    yarn_params: YarnParameters | None = None,
    longrope_params: LongRoPEScalingParameters | None = None,
    llama3_params: Llama3Parameters | None = None,
    emb_type: RopeType = RopeType.Default,
) -> RotaryEmbedding:
    """As in LMDeploy: for YaRN `max_position_embeddings` is the trained length, for LongRoPE the extended."""
    if not isinstance(emb_type, RopeType):
        raise TypeError(f"emb_type is {emb_type!r}; expected one of {', '.join(map(str, RopeType))}")
    checks.number("scaling_factor", scaling_factor, 0, exclusive=True)
    scaling: dict[str, Any] = {"rope_type": _RULES[emb_type], "factor": scaling_factor}
    for name, parameters, owner, kind in (
        ("yarn_params", yarn_params, RopeType.Yarn, YarnParameters),
        ("longrope_params", longrope_params, RopeType.LongRoPEScaling, LongRoPEScalingParameters),
        ("llama3_params", llama3_params, RopeType.Llama3, Llama3Parameters),
    ):
        if emb_type is owner:
            if not isinstance(parameters, kind):
                raise ValueError(f"{name} is {parameters!r}; expected {kind.__name__} for {emb_type}")
            scaling |= {field.name: getattr(parameters, field.name) for field in fields(kind)}
        elif parameters is not None:
            raise ValueError(f"{name} is given, but emb_type is {emb_type}; expected {owner}")
    if emb_type is RopeType.LongRoPEScaling:
        del scaling["factor"]  # the two lengths give it
    if emb_type is RopeType.Yarn and scaling["attention_factor"] is None:
        # Unlike Transformers, LMDeploy takes the ratio even where one of the two is 0.
        for name in ("mscale", "mscale_all_dim"):
            checks.number(name, scaling[name], 0)
        above, below = (yarn_magnitude(scaling_factor, scaling[x]) for x in ("mscale", "mscale_all_dim"))
        scaling["attention_factor"] = above / below
    return RotaryEmbedding(dim, base, scaling=scaling, max_position_embeddings=max_position_embeddings)
