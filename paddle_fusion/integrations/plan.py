"""Every change is planned before any is made, so that a model is patched wholly or not at all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from paddle.nn import Layer

from paddle_fusion.integrations import overrides
from paddle_fusion.nn.merge import MergedLinear
from paddle_fusion.nn.model_linears import install_packed, is_packed, packed_copy, restore_linear
from paddle_fusion.nn.packed import PackedParameter

_MOVED_BY_PATCH = "_moved_by_patch"  # marks a Linear that `undo` must restore


class Declined(Exception):
    """A rule leaves its layer alone, for the reason given. It raises this before it plans anything."""


class Rule(Protocol):
    def plan(self, layer: Any, plan: Plan) -> str:
        """Adds the changes for `layer` to `plan`, and says what it will run on ("" if it stays as it is)."""


class Plan:
    def __init__(self, weight_dtype: str | None, compute_dtype: str | None, tied: set[int]) -> None:
        self.weight_dtype, self.compute_dtype = weight_dtype, compute_dtype
        self.tied = tied  # the `id` of each parameter that layers share
        self.notes: list[str] = []
        self.gated: set[int] = set()  # the `id` of each Linear whose output is [gate | up]
        self.absorbed: set[int] = set()  # the `id` of each layer whose work its parent takes over
        self.claimed: dict[int, Rule] = {}  # rules that a parent chose for its sublayers, by `id`
        self._methods: list[tuple[Any, str, Callable[..., Any]]] = []
        self._linears: list[tuple[Layer, PackedParameter | None]] = []

    def replace(self, owner: Any, **functions: Callable[..., Any]) -> None:
        """Each named method will call its `function(owner, original method, ...)`."""
        for name in functions:
            merged = any(isinstance(x, MergedLinear) for x in vars(owner).get("_sub_layers", {}).values())
            if name in vars(owner) and not overrides.override_of(owner, name) and not merged:
                raise Declined(f"it has a {name} of its own")
        self._methods += [(owner, name, function) for name, function in functions.items()]

    def pack(self, linear: Layer, weight_dtype: str | None) -> None:
        compute_dtype = self.compute_dtype if weight_dtype == self.weight_dtype else None
        self._linears.append(
            (linear, packed_copy(linear, weight_dtype, compute_dtype, gated=id(linear) in self.gated))
        )

    def carry_out(self) -> None:
        """The wide weights are let go only at the end, since a failure has to bring them back."""
        owners = [change[0] for change in (*self._methods, *self._linears)]
        states = [(x, type(x), dict(vars(x)), dict(vars(x).get("_parameters", {}))) for x in owners]
        try:
            for linear, copy in self._linears:
                if not is_packed(linear):
                    vars(linear)[_MOVED_BY_PATCH] = True
                install_packed(linear, copy)
            for method in self._methods:
                overrides.install(*method)
        except BaseException:
            for owner, owner_type, attributes, parameters in states:
                object.__setattr__(owner, "__class__", owner_type)
                vars(owner).clear()
                vars(owner).update(attributes)
                attributes.get("_parameters", {}).update(parameters)
            raise


def undo(owner: Any) -> None:
    overrides.remove_all(owner)
    if _MOVED_BY_PATCH in vars(owner):
        restore_linear(owner)
        del vars(owner)[_MOVED_BY_PATCH]
