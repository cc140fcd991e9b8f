"""Collects all changes before applying any, so that patching is atomic."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from paddle.nn import Layer

from paddle_fusion.core.stock_layers import Linear
from paddle_fusion.core.tensors import is_auto_parallel
from paddle_fusion.integrations import overrides
from paddle_fusion.integrations.forms.form import Declined, Form, setting
from paddle_fusion.integrations.forms.stock_kernels import decline_if_slower
from paddle_fusion.integrations.serving import FusedForward
from paddle_fusion.integrations.verify.case import Proof
from paddle_fusion.integrations.verify.twin import is_projection
from paddle_fusion.integrations.verify.verifier import Verifier
from paddle_fusion.native import loader
from paddle_fusion.nn.frozen import FrozenWeight
from paddle_fusion.nn.merge import is_merged
from paddle_fusion.nn.model_linears import PackedLinear, forward_on_our_kernel, holders_of, use_our_kernel
from paddle_fusion.nn.packed import freeze, thaw, weight_of

_PACKED_BY_PATCH = "_packed_by_patch"  # marks a layer that `undo` must restore
_PARALLEL_SETTINGS = ("tensor_parallel_degree", "tensor_model_parallel_size")


class Rule(Protocol):
    def plan(self, layer: object, plan: Plan) -> str:
        """Adds the changes for `layer` to `plan` and says what it will run on, or raises `Declined`."""


class Plan:
    def __init__(self, weight_dtype: str | None, compute_dtype: str | None, owners: Sequence[object]) -> None:
        self.weight_dtype, self.compute_dtype, self.owners = weight_dtype, compute_dtype, owners
        self._holders = holders_of(x for x in owners if isinstance(x, Layer))
        self.notes: list[str] = []
        self.verifier, self._for_copies = Verifier(), Verifier()
        self.proofs: dict[Layer, Proof] = {}
        self.methods: list[tuple[object, str, Callable[..., object]]] = []
        self.attributes: list[tuple[object, str, object]] = []
        self.linears: list[Linear] = []  # that move to our kernel
        self._packed: list[tuple[Layer, str, FrozenWeight]] = []

    def fuse(self, layer: Layer, forms: Sequence[Form]) -> str:
        """The layer's forward will run those of `forms` that are verified for it."""
        if not forms:
            raise Declined("its sublayers do not fit any fused implementation")
        if len(forms[0].members) > 2 or layer._sub_layers:
            decline_if_parallel(layer)
        if not all(x._is_initialized() for x in Layer.parameters(layer)):
            raise Declined("its weights are not initialised yet")
        for name in forms[0].members:
            part = layer._sub_layers.get(name)
            is_other = part is not None and is_projection(part) and type(part) not in (Linear, PackedLinear)
            if is_other and not (part in self.proofs and self.proofs[part].form.is_projection):
                raise Declined(f"its {name} is a {type(part).__name__}: neither a Linear nor known LoRA")
        verified = self.verifier.verify(layer, forms)
        decline_if_slower(layer, verified.form)
        parts = {path: self.proofs[x].form for path, x in layer.named_sublayers() if x in self.proofs}
        self.replace(layer, forward=FusedForward(verified, self._for_copies, parts))
        proof = self.proofs[layer] = verified.proof
        exception = f", except where {proof.exception}" * bool(proof.exception)
        return proof.form.description + ", outside training" * (not proof.trains) + exception

    def form_of(self, layer: Layer | None) -> Form | None:
        return self.proofs[layer].form if layer in self.proofs else None

    def replace(self, owner: object, **functions: Callable[..., object]) -> None:
        """Each named method will call its `function(owner, original method, ...)`."""
        merged = any(is_merged(x) for x in vars(owner).get("_sub_layers", {}).values())
        for name in functions.keys() & vars(owner).keys():
            if not overrides.is_ours(vars(owner), name) and not merged:
                raise Declined(f"it has a {name} of its own")
        self.methods += [(owner, name, function) for name, function in functions.items()]

    def fused(self) -> dict[Layer, FusedForward]:
        return {owner: function for owner, _, function in self.methods if isinstance(function, FusedForward)}

    def sharers(self, layer: Layer, name: str = "weight") -> list[Layer]:
        """The other layers that hold this weight."""
        return [other for other, _ in self._holders[weight_of(layer, name)] if other is not layer]

    def pack(
        self, layer: Layer, name: str = "weight", *, gated: bool = False, transposed: bool = False
    ) -> str:
        """Packs the weight, in every layer that holds it. -> what the report says of it"""
        old = weight = weight_of(layer, name)
        dtypes = (old.weight_dtype, old.compute_dtype) if isinstance(old, FrozenWeight) else None
        if self.weight_dtype and dtypes != (self.weight_dtype, self.compute_dtype):
            options = {
                "gated": gated,
                "transposed": transposed,
                "keep_values": bool(self.sharers(layer, name)),
            }
            weight = FrozenWeight(old, self.weight_dtype, self.compute_dtype, **options)
            self._packed += [(*holder, weight) for holder in self._holders[old]]
        return f", {weight.weight_dtype} weights" if isinstance(weight, FrozenWeight) else ""

    def carry_out(self) -> None:
        """The full-precision weights are let go only at the end, since a failure has to bring them back."""
        with _all_or_nothing(self.owners):
            for owner in self.owners:
                overrides.remove_all(owner)
            for layer, name, weight in self._packed:
                set_packed_weight(layer, name, weight)
            for linear in self.linears:
                if type(linear) is Linear:  # a packed one has its own class
                    overrides.install(linear, "forward", forward_on_our_kernel)
            for method in self.methods:
                overrides.install(*method)
            for attribute in self.attributes:
                overrides.assign(*attribute)
        self._holders.clear()
        loader.release_free_memory()


def set_packed_weight(layer: Layer, name: str, weight: FrozenWeight) -> None:
    """Until `undo`. A Linear becomes a `PackedLinear`."""
    vars(layer)[_PACKED_BY_PATCH] = True
    if type(layer) is Linear:
        use_our_kernel(layer)
    weight.replace(weight_of(layer, name))
    freeze(layer, name, weight)


def undo(owners: Sequence[object]) -> None:
    with _all_or_nothing(owners):
        for owner in owners:
            overrides.remove_all(owner)
        packed = [x for x in owners if vars(x).pop(_PACKED_BY_PATCH, False)]
        thaw(packed)
    for layer in packed:
        if isinstance(layer, PackedLinear) and not is_merged(layer):
            object.__setattr__(layer, "__class__", Linear)


@contextmanager
def _all_or_nothing(owners: Sequence[object]) -> Iterator[None]:
    parameters = [x for owner in owners for x in vars(owner).get("_parameters", {}).values() if x is not None]
    classes = [(x, type(x)) for x in owners]
    dicts: list[dict[str, object]] = [
        *map(vars, (*owners, *parameters)),
        *(x._parameters for x in owners if isinstance(x, Layer)),
    ]
    states = [(x, dict(x)) for x in dicts]
    try:
        yield
    except BaseException:
        for x, cls in classes:
            object.__setattr__(x, "__class__", cls)
        for entries, before in states:
            entries.clear()
            entries.update(before)
        raise


def decline_if_parallel(layer: Layer) -> None:
    config, parameters = setting(layer, "config"), Layer.parameters(layer)
    split = any(isinstance(x := setting(config, name), int) and x > 1 for name in _PARALLEL_SETTINGS)
    if (
        split
        or setting(config, "sequence_parallel")
        or any(getattr(x, "is_distributed", False) for x in parameters)  # pickling drops it
        or is_auto_parallel(*parameters)
    ):
        raise Declined("it is tensor- or sequence-parallel")
