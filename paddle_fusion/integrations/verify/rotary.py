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
    """Guards what fixes the tables' shape, so that layers with other tables are verified apart.

    What it caches or rescales has no guard. A form checks the tables themselves at each call.
    """
    guards.skip(rotary)
    settings = {name for name, x in vars(rotary).items() if isinstance(x, PLAIN)} - OF_EVERY_LAYER
    changing = {name for name in settings if "cache" in name or name == "attention_scaling"}
    stored: set[str] = set()
    try:
        known.Walk(guards, lambda _: False, {*changing, *rotary._buffers}).run(rotary, "forward")
    except Declined:
        try:
            stored = Effects(rotary, guards).check()
        except Declined as reason:
            raise Declined(f"its {ROTARY} {reason}") from None
    for name in sorted(settings - changing - stored):
        guards.in_instance(rotary, name)
    for name in sorted(rotary._buffers.keys() - stored):
        guards.width(rotary, name)
