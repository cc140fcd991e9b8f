"""Decides which fused implementations may replace a layer's forward.

First the forward must qualify as known code (`known`) or plain code (`plain`). Any other forward is neither
run nor replaced. Test inputs (`trial`) then choose among the remaining candidates, which differ only in
constants and layout, and confirm one.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import filterfalse
from typing import NamedTuple

from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.entries import MISSING
from paddle_fusion.core.origins import package_of
from paddle_fusion.core.stock_layers import Linear
from paddle_fusion.integrations.forms.form import Declined, Form, Signature
from paddle_fusion.integrations.verify import known, plain, source
from paddle_fusion.integrations.verify.case import Proof, Verified
from paddle_fusion.integrations.verify.guards import (
    Guards,
    is_matrix,
    own_weight,
    require_paddle_layer,
    require_usual_call,
)
from paddle_fusion.integrations.verify.rotary import require_rotary
from paddle_fusion.integrations.verify.trial import Trial
from paddle_fusion.integrations.verify.twin import ROTARY, Twin, is_projection
from paddle_fusion.nn.packed import hides_a_parameter, weights_in


class _Earlier(NamedTuple):
    key: object  # what layers must share, besides what their code reads
    guards: Guards
    outcome: Proof | Declined


class Verifier:
    """Verify a layer's parts before the layer. `errors` gathers the faults of our own forms."""

    def __init__(self) -> None:
        self.verified: dict[Layer, Verified] = {}
        self.errors: list[str] = []
        self._earlier: list[_Earlier] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Verifier, ()

    def verify(self, layer: Layer, forms: Sequence[Form]) -> Verified:
        """Raises `Declined` if no form may replace the layer's forward."""
        if any(map(hides_a_parameter, Layer.sublayers(layer, include_self=True))):
            raise Declined("an attribute hides one of its parameters")
        shapes = {name: weight.shape for name, weight in weights_in(layer).items()}
        for name in shapes:
            if not any(f"{name}.".startswith(f"{member}.") for member in forms[0].members):
                raise Declined(f"its {name.removesuffix('.weight')} is not part of any fused implementation")
        parts = [id(x.proof) for x in map(self.verified.get, Layer.sublayers(layer)) if x]
        key = type(layer), forms, parts, shapes
        alike = ((x.guards.moved_to(layer), x.outcome) for x in self._earlier if x.key == key)
        guards, outcome = next((x for x in alike if x[0]), None) or self._first(layer, forms, key)
        if isinstance(outcome, Declined):
            raise outcome
        whole = Guards(layer)
        for each in (guards, *(self.verified[x].guards for x in guards.skipped if x in self.verified)):  # type: ignore[union-attr]
            whole.include(each)  # type: ignore[arg-type]
        self.verified[layer] = Verified(layer, outcome, whole)
        return self.verified[layer]

    def _first(self, layer: Layer, forms: Sequence[Form], key: object) -> tuple[Guards, Proof | Declined]:
        guards, outcome = Guards(layer), Proof()
        self.verified.pop(layer, None)
        unknown = ""
        try:
            outcome.trains = not _has_dropout(self._walk(layer, forms[0], guards))
            outcome.is_known = True
        except Declined as reason:
            guards, unknown = (
                Guards(layer),
                f"{reason}, and " * (package_of(type(layer)) in source.LIBRARIES),
            )
        try:
            guards.require_stock_operations()
            if any(isinstance(x, Linear) for x in Layer.sublayers(layer)):
                require_paddle_layer(guards, Linear)
            with Twin(layer) as twin:
                signature = Signature(layer, forms[0].arguments, forms[0].keywords)
                subject = plain.Subject(layer, signature, guards, self.verified.get, twin.altered)
                Trial(subject, twin, forms, outcome, self.errors).search()
            for name in forms[0].members:
                _guard_member(layer, name, guards, outcome.is_known)
            for part in filterfalse(is_projection, guards.skipped):
                require_usual_call(guards, guards.type_of(part))
            for part in filterfalse(is_projection, (layer, *guards.skipped)):
                if guards.in_class(guards.type_of(part), "training") is not MISSING:
                    raise Declined(f"{type(part).__name__} has a `training` of its own")
        except Declined as reason:
            self._earlier.append(_Earlier(key, guards, Declined(f"{unknown}{reason}")))
        else:
            self._earlier.append(_Earlier(key, guards, outcome))
        return guards, self._earlier[-1].outcome

    def _walk(self, layer: Layer, form: Form, guards: Guards) -> known.Walk:
        def is_apart(part: Layer) -> bool:
            if part is layer._sub_layers.get(ROTARY):
                require_rotary(part, guards)
            elif part in self.verified and not is_projection(part):
                if not self.verified[part].proof.is_known:
                    raise Declined(f"its {type(part).__name__} is not known code")
                guards.skip(part)
                walk.settings["dropout"] += [not self.verified[part].proof.trains]
            else:
                return is_projection(part) or any(part is layer._sub_layers.get(name) for name in form.live)
            return True

        walk = known.Walk(guards, is_apart, form.live)
        walk.run(layer, "forward")
        return walk


def _guard_member(layer: Layer, name: str, guards: Guards, is_known: bool) -> None:
    """A form reads it, though the layer's own code may not: a norm's bias, say, that is added later."""
    if is_matrix(own_weight(layer, name)):
        return
    if isinstance(guards.in_instance(layer, name), Tensor):
        guards.shape(layer, name)  # which assigning to its `data` changes
    if (part := layer._sub_layers.get(name)) is not None and is_projection(part):
        guards.shape(part, "weight")
        if not is_known:  # without a bias, a sign may stand on either side of a projection
            guards.shape(part, "bias")


def _has_dropout(walk: known.Walk) -> bool:
    """However small: a probe could miss it."""
    rates = [
        x for name, values in walk.settings.items() if "drop" in name or name in ("p", "prob") for x in values
    ]
    return any(isinstance(x, int | float) and x for x in rates)
