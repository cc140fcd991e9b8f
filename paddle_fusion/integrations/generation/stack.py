"""The forward of a known stack of blocks, which checks all their guards in one go.

A block's weights push the guards out of the CPU's cache, so checking each block just before it runs takes
twice as long. Both ways find the same, as long as only known code runs from the first block to the last.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from itertools import filterfalse

import paddle
from paddle import nn

from paddle_fusion.core.stock_layers import Linear
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.generation.path import LIVE
from paddle_fusion.integrations.overrides import is_hooked
from paddle_fusion.integrations.plan import Plan
from paddle_fusion.integrations.serving import already_checked, fused_forward
from paddle_fusion.integrations.verify.case import Verified
from paddle_fusion.integrations.verify.guards import Guards
from paddle_fusion.integrations.verify.known import Walk
from paddle_fusion.nn.model_linears import PackedLinear


def plan_stack(stack: nn.Layer, plan: Plan) -> None:
    guards, walked = Guards(stack), {stack, *stack.children()} - {stack.norm}
    with suppress(Declined):
        Walk(guards, lambda x: x not in walked or isinstance(x, Linear), LIVE).run(stack, "forward")
        plan.replace(stack, forward=StackForward(guards))


class StackForward:
    """Guards watch one model's objects, so in a copy of the model each block checks its own."""

    def __init__(self, guards: Guards | None = None) -> None:
        self._own = guards
        self._whole: Guards | None = None  # with the blocks', from when all last held
        self._blocks: list[Verified] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return StackForward, ()

    def __call__(
        self, stack: nn.Layer, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        if not (paddle.in_dynamic_mode() and self._runs_only_known_code(stack)):
            return original(*args, **kwargs)
        with already_checked(self._blocks):
            return original(*args, **kwargs)

    def _runs_only_known_code(self, stack: nn.Layer) -> bool:
        if (whole := self._whole) is not None and whole.hold():
            return True
        self._whole = None
        if self._own is None or not self._own.hold() or not (blocks := _known_blocks(stack)):
            return False
        self._blocks, self._whole = blocks, _joined(stack, [self._own, *(x.guards for x in blocks)])
        return True


def _known_blocks(stack: nn.Layer) -> list[Verified]:
    """With the last norm. Empty unless all blocks are known code and unchanged, and no layer has a hook."""
    blocks = []
    for block in stack.layers:
        if (verified := _known(block)) is None:
            return []
        blocks.append(verified)
    if any(map(is_hooked, stack.sublayers())):
        return []
    return blocks if (norm := _known(stack.norm)) is None else [*blocks, norm]


def _known(layer: object) -> Verified | None:
    if not isinstance(layer, nn.Layer) or is_hooked(layer) or (forward := fused_forward(layer)) is None:
        return None
    verified = forward.verified(layer)
    return verified if verified is not None and verified.proof.is_known else None


def _joined(stack: nn.Layer, parts: list[Guards]) -> Guards:
    """Each read once, and those that notice a hook or a switch to training.

    A block's plain Linears need none: its form looks for their hooks at each call, and then steps aside.
    """
    whole = Guards(stack)
    for part in parts:
        whole.include(part)
    linears = {x for x in stack.layers.sublayers() if type(x) in (Linear, PackedLinear)}
    for layer in filterfalse(linears.__contains__, stack.sublayers()):
        attributes = vars(layer)
        for name in ("training", "forward"):
            whole.item(attributes, name)
        for name in ("_forward_pre_hooks", "_forward_post_hooks"):
            whole.members(whole.item(attributes, name))
    return whole
