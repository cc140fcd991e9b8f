"""Makes a patched layer take the same path in both passes of a non-reentrant `recompute`.

Paddle pairs the tensors that the two passes save by their order. A fused implementation saves other tensors
than the original forward, and a hook that comes or goes between the passes would switch between the two.
"""

from __future__ import annotations

import sys
from enum import IntEnum
from types import FrameType
from weakref import WeakKeyDictionary

from paddle.nn import Layer

_SHARED = "holder_list"  # a variable of Paddle's first pass, which the closure that replays it also has


class Path(IntEnum):
    """A call that may take one of these may also take any lower one."""

    ORIGINAL = 0
    ASIDE = 1  # the original forward, in the form's `stepping_aside`
    FUSED = 2


def repeatable(layer: Layer, best: Path) -> Path:
    """`best`, unless this call repeats one that took a lower path."""
    frame = _innermost_pass()
    if frame is None or not isinstance(storage := frame.f_locals.get("storage"), WeakKeyDictionary):
        return best
    taken: set[Path] = vars(storage).setdefault("paddle_fusion_paths", {}).setdefault(layer, set())
    if _SHARED in frame.f_code.co_cellvars:
        taken.add(best)
    elif taken and best < min(taken):
        raise RuntimeError(
            f"a patched {type(layer).__name__} has changed or gained a hook since its forward pass, so "
            "`recompute` cannot repeat that pass. Change it after backward, or pass use_reentrant=True."
        )
    return max((path for path in taken if path <= best), default=best)


def _innermost_pass() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and _SHARED not in frame.f_code.co_cellvars and _SHARED not in frame.f_code.co_freevars:
        frame = frame.f_back
    return frame
