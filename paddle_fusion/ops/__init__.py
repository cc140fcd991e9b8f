"""One file per operator family: its signature, checks, native call and pure-Paddle fallback."""

from paddle_fusion.core.dispatch import OPERATORS
from paddle_fusion.ops import (  # noqa: F401
    activation,
    attention,
    cache,
    convolution,
    cross_entropy,
    decoder,
    delta_rule,
    linear,
    moe,
    norm,
    paged,
    penalty,
    rope,
    sample,
    softmax,
)

ALL = tuple(OPERATORS.values())
