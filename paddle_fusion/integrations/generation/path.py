"""Checks that all code run by `generate`, outside the blocks and the vision tower, is known code."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

from paddle import Tensor, nn

from paddle_fusion.core.stock_layers import Linear
from paddle_fusion.integrations.forms.form import Declined
from paddle_fusion.integrations.overrides import is_hooked, with_forward
from paddle_fusion.integrations.verify.guards import Guards
from paddle_fusion.integrations.verify.known import Walk

T = TypeVar("T")

LOOPS = ("greedy_search", "sample", "beam_search", "group_beam_search")
# These only settle a call's options, or are rewritten by each call.
LIVE = ("generation_config", "get_logits_processor", "deprecated_warnings", "rope_deltas")
_HELPERS = ("cache_utils", "logits_process", "stopping_criteria")  # the engine stands in for their classes


class Path(NamedTuple):
    name: str  # of the stack, within the model
    stack: nn.Layer  # it holds embed_tokens, layers and norm
    outer: dict[str, nn.Layer]  # by name: the model, the layers down to the stack, and the head
    helpers: frozenset[type]  # the library's caches, logits processors and stopping criteria
    attributes: frozenset[str]  # that its code reads

    def setting(self, layer: nn.Layer | None, name: str, default: T) -> T:
        """The default if no code reads it: another family's setting means nothing here."""
        return getattr(layer, name, default) if name in self.attributes else default

    def last_position_head(self) -> nn.Layer:
        """A copy of the LM head that computes only the logits that a decoding loop reads."""
        model, head = self.outer[""], self.outer["lm_head"]

        def forward(x: Tensor, **options: object) -> object:
            is_same = model.lm_head is head and not is_hooked(head)  # a block's hook may have changed that
            return model.lm_head(x[:, -1:] if is_same else x, **options)

        return with_forward(head, forward)


def stacks_in(model: nn.Layer) -> dict[str, nn.Layer]:
    layers = model.named_sublayers(include_self=True)
    return {name: x for name, x in layers if x._sub_layers.keys() >= {"embed_tokens", "layers", "norm"}}


def known_path(model: nn.Layer, guards: Guards) -> Path:
    layers, stacks = dict(model.named_sublayers(include_self=True, remove_duplicate=False)), stacks_in(model)
    if len(stacks) != 1:
        raise Declined("it does not have one layer that holds embed_tokens, layers and norm")
    name, stack = stacks.popitem()
    if sum(x is stack for x in layers.values()) > 1:
        raise Declined(f"{name} is also registered under another name")
    if "lm_head" not in layers:
        raise Declined("it has no lm_head")
    outer = {
        key: x for key, x in layers.items() if key in ("", "lm_head") or f"{name}.".startswith(f"{key}.")
    }
    walked = {*outer.values(), *stack.children()} - {stack.norm}  # it and the blocks have their own proofs
    walk = Walk(guards, lambda x: x not in walked or isinstance(x, Linear), LIVE)
    walk.run(model, "forward", "generate", *LOOPS)
    walk.method(type(model), "get_logits_processor")
    helpers: set[type] = set()
    while found := {x for x in walk.classes if x.__module__.endswith(_HELPERS)} - helpers:
        helpers |= found
        for cls in found:
            walk.whole_class(cls)
    for attention in (x for block in stack.layers for x in block.children()):
        if (rotary := attention._sub_layers.get("rotary_emb")) is not None:  # which a fused block still calls
            guards.item(attention._sub_layers, "rotary_emb")
            (inner := Walk(guards, lambda _: False)).run(rotary, "forward")
            walk.attributes |= inner.attributes
    return Path(name, stack, outer, frozenset(helpers), frozenset(walk.attributes))
