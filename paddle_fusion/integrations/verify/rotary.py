"""Checks an attention layer's `rotary_emb`, which the fused implementation still calls.

A form gives it another tensor than the layer does, and calls it after the guards have been checked. Trial
runs call a shallow copy of it. So it may read only its input's dtype and device, and change only its own
attributes. Known code was reviewed for that, and `effects` checks any other.
"""

from __future__ import annotations

from paddle import nn

from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.verify import known
from paddle_fusion.integrations.verify.effects import Effects
from paddle_fusion.integrations.verify.guards import OF_EVERY_LAYER, PLAIN, Guards
from paddle_fusion.integrations.verify.twin import ROTARY


def require_rotary(rotary: nn.Layer, guards: Guards) -> None:
    """Its settings and frequencies fix the tables' shape. Cached tables may grow, but not in width."""
    guards.skip(rotary)
    settings = [name for name, x in vars(rotary).items() if isinstance(x, PLAIN)]
    names = [name for name in (*settings, *rotary._buffers) if name not in OF_EVERY_LAYER]
    cached = [name for name in names if "cache" in name]
    for name in names:
        if name not in cached:
            guards.in_instance(rotary, name)
        elif rotary._buffers.get(name) is not None:
            guards.width(rotary, name)
    try:
        known.Walk(guards, lambda _: False, cached).run(rotary, "forward")
    except Declined:
        try:
            Effects(rotary, guards).check()
        except Declined as reason:
            raise Declined(f"its {ROTARY} {reason}") from None
