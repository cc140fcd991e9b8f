"""A fused form of a layer's forward, and the one call that it is given."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Iterable
from typing import Any

from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.integrations.probes import Probe, Rows
from paddle_fusion.ops.linear import Norm

# The name under which forms know an argument, and its other spellings.
_SPELLINGS = {
    "attention_mask": ("attn_mask", "mask"),
    "past_key_value": ("past_key_values", "layer_past", "past", "kv_cache", "cache"),
}
_OFTEN_IN_KWARGS = (
    "use_cache",
    "output_attentions",
    "position_ids",
    "cache_position",
    "batch_size",
    "return_dict",
)

Layout = tuple[str | None, ...] | None  # of a result: "output", "cache" or None for each entry; or a tensor


class Declined(Exception):
    """A layer is left alone, for the reason given."""


class Call(dict[str, Any]):
    """The context of one call: the input `x`, the other arguments by name, and what fusing adds to them."""

    x: Tensor
    layout: Layout = None
    causal = False  # the layer hides later keys by itself, whatever mask it is given
    norm: Norm | None = None  # a block's, for the first linear to apply
    residual: Tensor | None = None  # a block's, for the last linear to add

    def result(self, output: Tensor, cache: Any) -> Any:
        """In the layout that the layer's own forward gives."""
        if self.layout is None:
            return output
        return tuple([output if entry == "output" else entry and cache for entry in self.layout])


class Form:
    """What a layer may compute, in fused operators. It holds no layer, so it can be proved on a copy."""

    description: str
    weights: tuple[str, ...]  # the parameters, and the sublayers with parameters, that it accounts for
    arguments: tuple[str, ...] = ()  # those after the input that it accounts for
    follows: tuple[str, ...] = ()  # settings that it reads at every call
    has_gradient = True
    made_of_parts = False

    @property
    def accounted(self) -> tuple[str, ...]:
        return self.weights

    def run(self, layer: Layer, call: Call) -> Any:
        raise NotImplementedError

    def probes(self, layer: Layer, signature: Signature) -> Iterable[Probe]:
        """One for each way in which such a layer may be called."""
        return [Rows((2, 3, 5)[3 - axes :], self.width(layer)) for axes in (2, 1, 3, 0)]

    def width(self, layer: Layer) -> int:
        raise NotImplementedError

    def kind(self, layer: Layer, call: Call) -> Hashable:
        """Calls of one kind take one path through a forward. A form serves the kinds that it has matched."""
        return min(call.x.ndim, 4)

    def accepts(self, layer: Layer, call: Call) -> bool:
        return True


class Signature:
    """Turns the arguments of a layer's forward into a `Call`, and back."""

    def __init__(self, layer: Layer, accounted: Iterable[str]) -> None:
        _, *given = inspect.signature(type(layer).forward).parameters.values()
        named = [x for x in given if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        self.positional = [x.name for x in named if x.kind is not x.KEYWORD_ONLY]
        if not self.positional:
            raise Declined("its forward does not name its input")
        self.defaults = {x.name: x.default for x in named if x.default is not x.empty}
        self.required = {x.name for x in named} - self.defaults.keys()
        self.open = any(x.kind is x.VAR_KEYWORD for x in given)
        names = {x.name for x in named[1:]}.union(_OFTEN_IN_KWARGS * self.open)
        self.apart = {"cos", "sin"} <= names  # in place of position_embeddings
        spelt = {x: next((n for n in (x, *_SPELLINGS.get(x, ())) if n in names), None) for x in accounted}
        self.names = {ours: theirs for ours, theirs in spelt.items() if theirs}
        self.known = {self.positional[0], *self.names.values(), *("cos", "sin") * self.apart}

    def takes(self, name: str) -> bool:
        return name in self.names or (self.apart and name == "position_embeddings")

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """None if the call is wrong, or sets an argument that is not accounted for."""
        given = dict(zip(self.positional, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs) or not self.required <= given.keys():
            return None
        for name in given.keys() - self.known:
            if given[name] is not self.defaults.get(name, None if self.open else given):
                return None
        call = Call(self.defaults, **given)
        call.update({ours: call.get(theirs) for ours, theirs in self.names.items()})
        if self.apart and call["cos"] is not None:
            call["position_embeddings"] = call["cos"], call["sin"]
        call.x = call[self.positional[0]]
        return call

    def spell(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The keywords for those of `arguments` that the forward takes."""
        keywords = {theirs: arguments[ours] for ours, theirs in self.names.items() if ours in arguments}
        if self.apart:
            keywords["cos"], keywords["sin"] = arguments.get("position_embeddings") or (None, None)
        return dict.fromkeys(self.required.intersection(self.names.values())) | keywords
