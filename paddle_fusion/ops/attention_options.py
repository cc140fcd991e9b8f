"""The score options and head-shape checks shared by dense attention and KV-cache attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.kernel import Constraint, require
from paddle_fusion.core.tensors import UNKNOWN, needs_gradient
from paddle_fusion.ops.compute import COMPUTE, Compute, compute_dtype_named

Window = tuple[int | None, int | None]

MAX_NATIVE_HEAD_DIM = 256  # kMaxHeadDim in custom_ops/api/attention.h
_UNLIMITED, _MAX_WINDOW = -1, 2**40


class ScoreOptions(NamedTuple):
    causal: bool = False
    scale: float | None = None
    window: Window | None = None
    softcap: float | None = None
    compute_dtype: str | None = None

    def check(self) -> None:
        checks.flag("causal", self.causal)
        if self.scale is not None:
            checks.number("scale", self.scale)
        if self.softcap is not None:
            checks.number("softcap", self.softcap, 0, exclusive=True)
        if self.window is not None:
            if not isinstance(self.window, tuple) or len(self.window) != 2:
                raise TypeError(f"window is {self.window!r}; expected (left, right), each a count or None")
            for name, side in zip(("window[0]", "window[1]"), self.window, strict=True):
                if side is not None:
                    checks.integer(name, side)

    def compute(self, *inputs: Tensor) -> Compute:
        may_round = self.compute_dtype and not needs_gradient(*inputs)
        return COMPUTE[self.compute_dtype] if may_round else Compute.FLOAT32

    def native(self, heads: Tensor, *others: Tensor) -> tuple[int, int, float, float, Compute]:
        """ScoreOptions in custom_ops/api/attention.h, for q or k as `heads`. `others` may train too."""
        causal, scale, window, softcap, _ = self
        left = right = _UNLIMITED
        if window is not None:
            left, right = (_UNLIMITED if side is None else min(int(side), _MAX_WINDOW) for side in window)
        return (
            left,
            0 if causal else right,
            scale_for(heads, scale),
            float(softcap or 0),
            self.compute(heads, *others),
        )


def score_options(
    causal: bool, scale: float | None, window: Any, softcap: float | None, compute_dtype: Any
) -> ScoreOptions:
    window = tuple(window) if isinstance(window, list) else window
    return ScoreOptions(causal, scale, window, softcap, compute_dtype_named(compute_dtype))


def scale_for(heads: Tensor, scale: float | None) -> float:
    if scale is not None:
        return float(scale)
    if (head_dim := heads.shape[-1]) == UNKNOWN:
        raise ValueError(f"q has shape {list(heads.shape)}; expected a known head size, or a scale")
    return head_dim**-0.5


def native_head_dim(heads_of: Callable[[Any], Tensor]) -> Constraint:
    reason = f"the head size is unknown or above {MAX_NATIVE_HEAD_DIM}"
    return require(lambda call: 0 <= heads_of(call).shape[-1] <= MAX_NATIVE_HEAD_DIM, reason)


def check_heads(name: str, heads: int, kv_heads: int) -> None:
    if UNKNOWN not in (heads, kv_heads) and (heads % kv_heads if kv_heads else heads):
        raise ValueError(f"{name} has {kv_heads} heads; expected a divisor of the {heads} query heads")
