"""Runs a layer and its candidate forms on probes, to find which form serves each kind of call."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.integrations.forms.form import Call, Convention, Declined, Form
from paddle_fusion.integrations.verify import plain
from paddle_fusion.integrations.verify.case import Case, Proof
from paddle_fusion.integrations.verify.isolation import cpu_by_default
from paddle_fusion.integrations.verify.probes import Probe
from paddle_fusion.integrations.verify.symbols import NotPlain, Raised
from paddle_fusion.integrations.verify.twin import Twin

# The largest error in a row, over the row's largest value.
_SAME = 3e-5
# On an accelerator, this much may come from TF32, or from another activation or constant. The CPU decides.
_NEAR = 5e-2
_MOST_CHANNELS = 2**17  # a probe has up to 40 rows. A longer vector of weights is a table, and no norm's.


class _Differs(Declined):
    """On a probe, which may be only a wrong guess at the layer's arguments."""


class _Group(NamedTuple):
    """Calls that are served only if every probe of them matches."""

    kind: Hashable
    without: frozenset[str]  # the arguments that are None, of those that the code asks about


class Trial:
    """`search` fills in `proof`, or raises `Declined`. `errors` gathers the faults of our own forms."""

    def __init__(
        self, subject: plain.Subject, twin: Twin, forms: Sequence[Form], proof: Proof, errors: list[str]
    ) -> None:
        self.subject, self.signature, self.twin, self.forms = subject, subject.signature, twin, list(forms)
        self.proof, self.errors = proof, errors
        self._findings: dict[str, plain.Finding | NotPlain | Raised] = {}
        self._cases: list[tuple[_Group, Case]] = []
        self._unserved: set[_Group] = set()
        self._exceptions: list[tuple[Probe, str]] = []
        self._refusal = self._misfit = ""
        self._a_form_has_run = False

    def search(self) -> None:
        proof = self.proof
        for probe in self.forms[0].probes(self.subject.layer, self.signature):
            if probe.width > _MOST_CHANNELS:
                raise Declined(f"its input would have more than {_MOST_CHANNELS} channels")
            if form := self._confirm(self.forms, probe):
                self.forms.sort(key=lambda x: x is not form)
                proof.probes.append((probe, form))
        paths = {(form, probe.path()): probe for probe, form in reversed(proof.probes)}
        for (form, _), probe in paths.items():
            for variation in probe.variations(form):
                self._confirm([form], variation)
        for group, case in self._cases:
            fails = any(x.kind == group.kind and x.without <= group.without for x in self._unserved)
            if not fails and case not in proof.cases.setdefault(group.kind, []):
                proof.cases[group.kind].append(case)
        if not proof.cases:
            reasons = [reason for _, reason in self._exceptions]
            raise self._declined([*reasons, self._refusal or "it differs from the fused implementation"][0])
        tables = {
            getattr(probe, "tables", None) for probe, _ in proof.probes
        }  # the others were wrong guesses
        proof.exception = next(
            (why for x, why in self._exceptions if getattr(x, "tables", None) in tables), ""
        )

    def _declined(self, reason: str) -> Declined:
        if self._misfit and not self._a_form_has_run:
            self.errors.append(self._misfit)
        return Declined(self._misfit if self._misfit in self.errors else reason)

    def _confirm(self, forms: Sequence[Form], probe: Probe) -> Form | None:
        """Records the case of the first form that gives what the layer does, on such a call."""
        call = self._call(self.twin, probe)[0]
        if call is None:
            self._refusal = f"it needs {', '.join(self.signature.required - self.signature.known)}"
            return None
        group = _Group(forms[0].kind(self.twin.layer, call), frozenset(probe.without))
        try:
            case = self._case(forms, probe, training=False)
        except Raised as error:  # it may refuse only these values, so its kind of call is not verified
            # A layer that takes no past rightly refuses a mask that is wide enough for one.
            if self.signature.takes("past_key_value") or not probe.has_past:
                self._unserved.add(group)
            self._refusal = self._refusal or f"its forward refuses {probe}: {error}"
            return None
        except (NotPlain, Declined) as reason:
            if not probe.optional:
                raise self._declined(str(reason)) from None
            self._unserved.add(group)
            if not (probe.without or isinstance(reason, _Differs)):
                self._exceptions.append((probe, str(reason)))
            return None
        self._cases.append((group, case))
        if not self.proof.is_known and self.proof.trains and self._finding(probe, False).reads_training:
            try:
                self.proof.trains = self._case([case.form], probe, training=True) == case
            except (NotPlain, Declined, Raised):
                self.proof.trains = False
        for name in sorted(case.conditions.keys() - set(probe.without)):  # the code asks whether it is given
            self._confirm([case.form], replace(probe, without=(*probe.without, name), optional=True))
        return case.form

    def _finding(self, probe: Probe, training: bool) -> plain.Finding:
        if (key := repr((probe.for_tracing()[0], training))) not in self._findings:
            try:
                self._findings[key] = self.subject.traced(self.forms, probe, training)
            except (NotPlain, Raised) as reason:
                self._findings[key] = reason
            except Declined as reason:
                self._findings[key] = NotPlain(str(reason))
            except Exception as error:
                self.errors.append(f"paddle_fusion's tracer failed: {error!r:.200}")
                self._findings[key] = NotPlain(self.errors[-1])
        if isinstance(found := self._findings[key], Exception):
            raise found
        return found

    def _case(self, forms: Sequence[Form], probe: Probe, training: bool) -> Case:
        if self.proof.is_known:
            return self._matched(self.twin, forms, probe, training)
        found = self._finding(probe, training)
        case = self._matched(self.twin, [form for form in forms if form in found.forms], probe, training)
        # Wider tables or a wider mask would promote the keys and the weights that it hands out.
        hands_out = {"cache", "tensor"} & {*case.convention.results} or getattr(probe, "new_cache", None)
        return Case(
            case.form,
            case.convention._replace(uses_weights=found.uses_weights),
            found.conditions,
            frozenset(found.dtypes),
            eager_only=found.reads_mode,
            one_dtype=found.compares_dtypes or bool(hands_out),
            promoting=frozenset(found.promoting),
        )

    def _matched(self, twin: Twin, forms: Sequence[Form], probe: Probe, training: bool) -> Case:
        near = []
        with twin.changed(probe.settings, training), paddle.no_grad():
            call, keywords = self._call(twin, probe)
            try:
                result = type(twin.layer).forward(twin.layer, call.x, **keywords)
            except Exception as error:
                raise Raised(error) from error
            if twin.is_changed():
                raise _Differs("its forward changes its own settings")
            convention, expected = _convention(result, call), _observed(result, call)
            for form in forms:
                call = self._call(twin, probe)[0]
                call.convention, call.is_probe, call.are_plain = convention, True, False
                found = self._run(twin, form, call, _nesting(result))
                if _agree(found, expected, _SAME):
                    return Case(form, convention._replace(own_tables=call.own_tables))
                if not twin.like.place.is_cpu_place() and _agree(found, expected, _NEAR):
                    near.append(form)
        if near:
            with cpu_by_default(), Twin(self.subject.layer, on_cpu=True) as exact, suppress(Raised):
                return self._matched(exact, near, probe, training)
        raise _Differs(f"it differs from the fused implementation on {probe}")

    def _call(self, twin: Twin, probe: Probe) -> tuple[Call, dict[str, object]]:
        arguments = probe.arguments(self.forms[0], twin.like, twin.layer_idx)
        keywords = self.signature.spell(arguments)
        return self.signature.bind((arguments["x"],), keywords), keywords  # type: ignore[return-value]

    def _run(self, twin: Twin, form: Form, call: Call, nesting: object) -> list[np.ndarray] | None:
        """A form that is a wrong guess declines, or an operator refuses its shapes. All else is our fault."""
        try:
            x = call.x  # a block's form moves it on
            result = form.run(twin.layer, call)
            call.x = x
            found = _observed(result, call)
        except Declined:
            return None
        except Exception as error:
            if self._misfit not in self.errors:
                self._misfit = f"paddle_fusion's own form, {type(form).__name__}, failed: {error!r:.200}"
                self.errors += [self._misfit] * (not isinstance(error, ValueError))
            return None
        self._a_form_has_run = True
        return found if _nesting(result) == nesting else None


def _agree(found: list[np.ndarray] | None, expected: list[np.ndarray], tolerance: float) -> bool:
    if not found or [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in expected]:
        return False
    for x, y in zip(found, expected, strict=True):
        rows = -1 if y.shape[-1] > 7 else None  # a few values may all be small by chance
        if not (np.abs(x - y) <= tolerance * np.abs(y).max(axis=rows, keepdims=True, initial=0)).all():
            return False
    return True


def _convention(result: object, call: Call) -> Convention:
    past = call.get("past_key_value")
    extras = getattr(past, "extra_keys", None)
    if isinstance(result, Tensor):
        return Convention((), extras)
    if type(result) is not tuple:
        raise Declined(f"it returns a {type(result).__name__}")
    if hasattr(past, "update") and any(isinstance(x, list | tuple) for x in result):
        raise _Differs("it returns a pair beside its cache object")
    others = (None if x is None else "tensor" if isinstance(x, Tensor) else "cache" for x in result[1:])
    return Convention(("output", *others), extras, list in map(type, result))


def _nesting(result: object) -> object:
    """Its tuples and lists, and the type of each member: `y` cannot stand for `(y, None)`."""
    if isinstance(result, list | tuple):
        return type(result), [_nesting(x) for x in result]
    return Tensor if isinstance(result, Tensor) else type(result)


def _observed(result: object, call: Call) -> list[np.ndarray]:
    """Every tensor in the result and, since a forward may write to them, in the arguments."""
    return [x.detach().contiguous().numpy() for x in _tensors([result, call.x, call.get("past_key_value")])]


def _tensors(x: object) -> Iterator[Tensor]:
    if isinstance(x, Tensor):
        yield x
    elif not callable(x):
        for member in x if isinstance(x, list | tuple) else getattr(x, "__dict__", {}).values():
            yield from _tensors(member)
