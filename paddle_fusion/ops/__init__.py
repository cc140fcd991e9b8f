"""One file per operator family: its signature, checks, native call and pure-Paddle fallback."""

from paddle_fusion.core.dispatch import OPERATORS
from paddle_fusion.ops import activation, attention, cache, linear, loss, norm, penalty, rope, softmax  # noqa: F401

ALL = tuple(OPERATORS.values())
