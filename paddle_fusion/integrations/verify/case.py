"""The result of verifying a layer: which fused implementation handles which kind of call."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.tensors import TENSOR_TYPES
from paddle_fusion.integrations.forms.form import Call, Convention, Form, Signature
from paddle_fusion.integrations.overrides import is_hooked
from paddle_fusion.integrations.verify.guards import Guards
from paddle_fusion.integrations.verify.probes import Probe
from paddle_fusion.nn.frozen import FrozenWeight
from paddle_fusion.nn.packed import weight_of

_training, _forward = operator.itemgetter("training"), operator.methodcaller("get", "forward")
_pre_hooks, _post_hooks = map(operator.itemgetter, ("_forward_pre_hooks", "_forward_post_hooks"))


def described(value: object) -> object:
    """All that plain code can learn of an argument that no form reads."""
    if value is None or isinstance(value, bool):
        return value
    return paddle.Tensor if isinstance(value, TENSOR_TYPES) else type(value)


@dataclass(frozen=True)
class Case:
    """The form for one kind of call, and what else must be true of the call."""

    form: Form
    convention: Convention
    conditions: Mapping[str, object] = field(default_factory=dict)  # `described` arguments, by name
    dtypes: frozenset[paddle.dtype] | None = None  # None for any
    eager_only: bool = False
    one_dtype: bool = False  # for the mask, the tables and the past too
    promoting: frozenset[str] = frozenset()  # arguments whose dtype may spread to the output

    def covers(self, call: Call, dtype: paddle.dtype) -> bool:
        if self.dtypes is None:
            return True
        if self.one_dtype and paddle.get_default_dtype() == "float64":  # a mask that it builds may have that
            return False
        tensors = call.tensors(None if self.one_dtype else self.promoting)
        return (
            dtype in self.dtypes
            and all(described(call.get(name)) is value for name, value in self.conditions.items())
            and (not self.eager_only or paddle.in_dynamic_mode())
            and all(x.dtype == call.x.dtype for x in tensors if x.is_floating_point())
        )


@dataclass
class Proof:
    """Layers that are alike in all that their code reads share one."""

    is_known: bool = False
    cases: dict[Hashable, list[Case]] = field(default_factory=dict)  # by the kind of call
    probes: list[tuple[Probe, Form]] = field(default_factory=list)  # that have matched
    trains: bool = True
    exception: str = ""  # why some kinds of call are left to the layer

    @property
    def form(self) -> Any:
        """The one that matched first."""
        return self.probes[0][1]


class Verified:
    """One layer's proof, with the guards of its own code and of its parts'."""

    def __init__(self, layer: Layer, proof: Proof, guards: Guards) -> None:
        self.proof, self.form, self.guards = proof, proof.form, guards
        self.signature = Signature(layer, self.form.arguments, self.form.keywords)
        self._skipped = [x for x in guards.skipped if x is not layer]
        self._slots = [(x, name) for x in Layer.sublayers(layer, include_self=True) for name in x._parameters]
        self._stores = list({id(x): x._parameters.values() for x, _ in self._slots}.values())
        self._attributes = [vars(x) for x in self._skipped]
        self._forwards: list[object] | None = None  # the parts' own, when they were last found to be ours

    def holds(self, layer: Layer) -> bool:
        """Whether the layer is as it was verified, and no hook waits on a part that the form would skip."""
        training, parts = vars(layer)["training"], self._attributes
        if (
            any(map(_pre_hooks, parts))
            or any(map(_post_hooks, parts))
            or (not training) in map(_training, parts)
        ):
            return False
        if (forwards := list(map(_forward, parts))) != self._forwards:
            if any(map(is_hooked, self._skipped)):
                return False
            self._forwards = forwards
        return (self.proof.trains or not training) and self.guards.hold()

    def weights(self) -> list[Tensor | FrozenWeight]:
        return [x for slot in self._slots if (x := weight_of(*slot)) is not None]

    def parameters(self) -> Iterator[Tensor | None]:
        """Quicker than `weights`, and without the packed ones."""
        return chain.from_iterable(self._stores)

    def plain_weights(self) -> list[Tensor | FrozenWeight]:
        """Plain code's, which were traced with the input's dtype. Empty for known code."""
        return [] if self.proof.is_known else self.weights()

    def case_for(self, layer: Layer, call: Call, dtype: paddle.dtype, training: bool) -> Case | None:
        if training and not self.proof.trains:
            return None
        for case in self.proof.cases.get(self.form.kind(layer, call), ()):
            if case.covers(call, dtype):
                return case
        return None
