"""Every change is planned before any is made, so that a model is patched wholly or not at all."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.integrations import overrides
from paddle_fusion.integrations.form import Declined, Form
from paddle_fusion.integrations.proof import Proof, Prover
from paddle_fusion.integrations.serving import FusedForward
from paddle_fusion.integrations.stock_kernels import decline_if_slower
from paddle_fusion.nn import watched
from paddle_fusion.nn.merge import MergedLinear
from paddle_fusion.nn.model_linears import drop_wide_weights, install_packed, packed_copy, restore_linear
from paddle_fusion.nn.packed import PackedLayer

_MOVED_BY_PATCH = "_moved_by_patch"  # marks a Linear that `undo` must restore
_PARALLEL_SETTINGS = ("tensor_parallel_degree", "tensor_model_parallel_size")


class Rule(Protocol):
    def plan(self, layer: Any, plan: Plan) -> str:
        """Adds the changes for `layer` to `plan` and says what it will run on, or raises `Declined`."""


class Plan:
    def __init__(self, weight_dtype: str | None, compute_dtype: str | None, tied: set[Tensor]) -> None:
        self.weight_dtype, self.compute_dtype, self.tied = weight_dtype, compute_dtype, tied
        self.notes: list[str] = []
        self.prover = Prover()
        self.proofs: dict[Layer, Proof] = {}
        self.methods: list[tuple[Any, str, Callable[..., Any]]] = []
        self.attributes: list[tuple[Any, str, Any]] = []
        self.copies: list[tuple[Tensor, watched.PackedCopy]] = []  # of parameters that keep their values
        self._linears: list[tuple[Layer, watched.PackedCopy | None]] = []

    def fuse(self, layer: Layer, forms: Sequence[Form]) -> str:
        """The layer's forward will run those of `forms` that are proved to match it."""
        if not forms:
            raise Declined("its sublayers do not fit any fused form")
        if len(forms[0].weights) > 2 or layer._sub_layers:
            decline_if_parallel(layer)
        proof = self.prover.prove(layer, forms)
        decline_if_slower(layer, proof.form)
        self.replace(layer, forward=FusedForward(layer, proof))
        self.proofs[layer] = proof
        return proof.form.description + ", outside training" * (not proof.trains)

    def replace(self, owner: Any, **functions: Callable[..., Any]) -> None:
        """Each named method will call its `function(owner, original method, ...)`."""
        merged = any(isinstance(x, MergedLinear) for x in vars(owner).get("_sub_layers", {}).values())
        for name in functions.keys() & vars(owner).keys():
            if not isinstance(vars(owner)[name], overrides.Override) and not merged:
                raise Declined(f"it has a {name} of its own")
        self.methods += [(owner, name, function) for name, function in functions.items()]

    def fused(self) -> dict[Layer, FusedForward]:
        return {owner: function for owner, _, function in self.methods if isinstance(function, FusedForward)}

    def pack(self, linear: Layer, narrow: bool, gated: bool = False) -> None:
        dtypes = (self.weight_dtype, self.compute_dtype) if narrow else (None, None)
        self._linears.append((linear, packed_copy(linear, *dtypes, gated=gated)))

    def carry_out(self, owners: Sequence[Any]) -> None:
        """The wide weights are let go only at the end, since a failure has to bring them back."""
        with _all_or_nothing(owners):
            for owner in owners:
                overrides.remove_all(owner)
            for linear, copy in self._linears:
                move_linear(linear, copy)
            for entry in self.copies:
                watched.watch(*entry)
            for method in self.methods:
                overrides.install(*method)
            for attribute in self.attributes:
                overrides.assign(*attribute)
        drop_wide_weights([linear for linear, copy in self._linears if copy])


def move_linear(linear: Layer, copy: watched.PackedCopy | None) -> None:
    """To our kernel, until `undo`."""
    if not isinstance(linear, PackedLayer):
        vars(linear)[_MOVED_BY_PATCH] = True
    install_packed(linear, copy)


def undo(owners: Sequence[Any]) -> None:
    with _all_or_nothing(owners):
        for owner in owners:
            overrides.remove_all(owner)
            if vars(owner).pop(_MOVED_BY_PATCH, False):
                restore_linear(owner)
            elif not isinstance(owner, PackedLayer):
                for parameter in vars(owner).get("_parameters", {}).values():
                    watched.unwatch(parameter)


@contextmanager
def _all_or_nothing(owners: Sequence[Any]) -> Iterator[None]:
    parameters = [x for owner in owners for x in vars(owner).get("_parameters", {}).values() if x is not None]
    states = [(x, type(x), dict(vars(x))) for x in (*owners, *parameters)]
    try:
        yield
    except BaseException:
        for x, cls, attributes in states:
            object.__setattr__(x, "__class__", cls)
            vars(x).clear()
            vars(x).update(attributes)
        raise


def decline_if_parallel(layer: Layer) -> None:
    config = getattr(layer, "config", None)
    split = any((getattr(config, name, None) or 1) > 1 for name in _PARALLEL_SETTINGS)
    if (
        split
        or getattr(config, "sequence_parallel", False)
        or any(x.is_distributed for x in layer.parameters())
    ):
        raise Declined("it is tensor- or sequence-parallel")
