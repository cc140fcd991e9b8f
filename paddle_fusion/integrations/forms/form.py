"""`Form`, the base class of a layer's fused implementation, and `Call`, the arguments of one call."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.tensors import TENSOR_TYPES
from paddle_fusion.integrations.verify.formula import Formula
from paddle_fusion.integrations.verify.probes import Probe, Rows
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


class Declined(Exception):
    """A layer is left alone, for the reason given."""


class NotVerified(Exception):
    """A call is for the layer's own forward, since the layer `rotary` gave tables of an untested shape."""

    def __init__(self, rotary: Layer | None, tables: object) -> None:
        self.rotary, self.tables = rotary, tables


def setting(owner: object, name: str) -> object:
    """None if it has none. A config may be a dict, and may raise anything for a name that it lacks."""
    with suppress(Exception):
        return owner.get(name) if isinstance(owner, dict) else getattr(owner, name)
    return None


def forwards_parameters(layer: Layer) -> list[inspect.Parameter]:
    """Those after `self`."""
    try:
        return list(inspect.signature(type(layer).forward).parameters.values())[1:]
    except (TypeError, ValueError):  # as for a property, or a native function
        raise Declined(f"{type(layer).__name__}.forward has no signature") from None


class TableShape(NamedTuple):
    """Of the tables that a layer's own rotary layer gives."""

    rank: int
    width: int
    axes: int | None  # of position, in M-RoPE


class Convention(NamedTuple):
    """How a layer's own forward hands things over, for one kind of call."""

    # Of its tuple: "output", "cache", "tensor" (such as attention weights) or None. Empty for a bare tensor.
    results: tuple[str | None, ...] = ()
    cache_extras: tuple[str, ...] | None = None  # the keys of the dict that it gives a cache's `update`
    pair_is_list: bool = False
    own_tables: TableShape | None = None
    uses_weights: bool = False  # a block needs its attention's weights, though it does not return them


class Expected(NamedTuple):
    """What a forward must compute, to be what a form computes."""

    output: Formula
    others: tuple[Formula, ...] = ()  # that it may return as well


class Call(dict[str, Any]):
    """The context of one call: the input `x`, the other arguments by name, and what fusing adds to them."""

    x: Tensor
    convention = Convention()
    is_known = False  # the layer is known code
    is_probe = False
    are_plain = True  # its projections are plain Linears: `accepts` found no LoRA, and it is no probe
    causal = False  # the layer hides later keys by itself, whatever mask it is given
    own_tables: TableShape | None = None  # once the form has them
    tables: Any = None  # the rotary tables, as the layer has them
    norm: Norm | None = None  # a block's, for the first linear to apply
    residual: Tensor | None = None  # a block's, for the last linear to add

    def tensors(self, names: Iterable[str] | None = None) -> list[Tensor]:
        """Those among the arguments, and in their pairs. A cache object is not looked into."""
        values: Iterable[Any] = self.values() if names is None else map(self.get, names)
        members = (y for x in values for y in (x if type(x) in (tuple, list) else [x]))
        return [x for x in members if isinstance(x, TENSOR_TYPES)]

    def result(self, output: Tensor, cache: object = None, tensor: Tensor | None = None) -> object:
        """As the layer's own forward gives it."""
        if not self.convention.results:
            return output
        cache = list(cache) if self.convention.pair_is_list and isinstance(cache, tuple) else cache
        parts = {"output": output, "cache": cache, "tensor": tensor, None: None}
        return tuple([parts[entry] for entry in self.convention.results])


class Form:
    """What a layer may compute, in fused operators. It holds no layer, so it can be probed on a copy."""

    description: str
    members: tuple[str, ...]  # the parameters, and the sublayers with parameters, that it accounts for
    arguments: tuple[str, ...] = ()  # those after the input that it accounts for
    keywords: tuple[str, ...] = ()  # those of them that known code takes in its **kwargs
    live: tuple[str, ...] = ()  # attributes that it reads at every call
    is_projection = False  # other forms may call its layer in the place of a Linear

    def run(self, layer: Layer, call: Call) -> object:
        raise NotImplementedError

    def formulas(self, call: Call) -> Iterable[Expected]:
        """Each way in which plain code may spell it. With none, it replaces only known code."""
        return ()

    def probes(self, layer: Layer, signature: Signature) -> Iterable[Probe]:
        """One for each way in which such a layer may be called."""
        return [Rows((2, 3, 5)[3 - axes :], self.width(layer)) for axes in (2, 1, 3, 0)]

    def width(self, layer: Layer) -> int:
        raise NotImplementedError

    def kind(self, layer: Layer, call: Call) -> Hashable:
        """Calls of one kind take one path through a forward. A form serves the kinds that it has matched."""
        return call.x.ndim, *call.x.shape[-1:]

    def accepts(self, layer: Layer, call: Call) -> bool:
        return True

    def stepping_aside(self, layer: Layer, call: Call) -> AbstractContextManager[object]:
        """The context in which the layer's own forward takes a call that the form does not accept."""
        return nullcontext()


class Signature:
    """Turns the arguments of a layer's forward into a `Call`, and back."""

    def __init__(self, layer: Layer, accounted: Sequence[str], keywords: tuple[str, ...] = ()) -> None:
        given = forwards_parameters(layer)
        named = [x for x in given if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        self.positional = [x.name for x in named if x.kind is not x.KEYWORD_ONLY]
        if not self.positional:
            raise Declined("its forward does not name its input")
        if any(x.kind is x.POSITIONAL_ONLY for x in named[1:]):  # probes pass them by name
            raise Declined("its forward has positional-only arguments after its input")
        self.defaults = {x.name: x.default for x in named if x.default is not x.empty}
        self.required = {x.name for x in named} - self.defaults.keys()
        self.is_wrapped = hasattr(type(layer).forward, "__wrapped__")
        self.open = any(x.kind is x.VAR_KEYWORD for x in given)
        names = {x.name for x in named[1:]}.union((*_OFTEN_IN_KWARGS, *keywords) * self.open)
        self.in_kwargs = names - {x.name for x in named}
        # Whether two arguments take the place of `position_embeddings`.
        self.apart = {"cos", "sin"} <= names and "position_embeddings" in set(accounted) - names
        spelt = {x: next((n for n in (x, *_SPELLINGS.get(x, ())) if n in names), None) for x in accounted}
        self.names = {ours: theirs for ours, theirs in spelt.items() if theirs}
        self.known = {self.positional[0], *self.names.values(), *("cos", "sin") * self.apart}
        self._named = self.known - self.in_kwargs

    def takes(self, name: str) -> bool:
        return name in self.names or (self.apart and name == "position_embeddings")

    def bind(self, args: tuple[object, ...], kwargs: dict[str, Any], is_known: bool = True) -> Call | None:
        """None if the call is wrong, or sets an argument that is not accounted for.

        Known code takes a keyword that is None for one that is absent.
        """
        given = dict(zip(self.positional, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs) or not self.required <= given.keys():
            return None
        # A decorator can tell how arguments are given, and may have defaults of its own.
        if self.is_wrapped and not (
            is_known or (len(args) == 1 and self._named <= given.keys() <= self.known)
        ):
            return None
        for name in given.keys() - self.known:
            if given[name] is not self.defaults.get(name, None if self.open and is_known else given):
                return None
        call = Call(self.defaults, **given)
        call.update({ours: call.get(theirs) for ours, theirs in self.names.items()})
        if self.apart and not (call["cos"] is None and call["sin"] is None):
            call["position_embeddings"] = call["cos"], call["sin"]
        call.x, call.is_known = call[self.positional[0]], is_known
        return call

    def spell(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The keywords for those of `arguments` that the forward takes."""
        keywords = {theirs: arguments[ours] for ours, theirs in self.names.items() if ours in arguments}
        if self.apart:
            keywords["cos"], keywords["sin"] = arguments.get("position_embeddings") or (None, None)
        # A decorated forward is served only with every argument given, so it is verified that way.
        due = self._named if self.is_wrapped else self.required
        return {x: self.defaults.get(x) for x in self.names.values() if x in due} | keywords
