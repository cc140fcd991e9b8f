"""Runs a layer's own forward beside its possible fused forms, and keeps those that give the same."""

from __future__ import annotations

import math
import random
import re
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.dispatch import in_scope
from paddle_fusion.core.tensors import to_device_of
from paddle_fusion.integrations.form import Declined, Form, Layout, Signature
from paddle_fusion.integrations.probes import Probe, noise
from paddle_fusion.integrations.twin import Path, Twin, absorbed, follow
from paddle_fusion.nn.packed import compute_dtype_of, weights_in

# The largest error in a row, over the row's largest value. Trained weights can magnify rounding, and so do
# narrow arithmetic and an accelerator's TF32.
_SEEDED, _TRAINED, _NARROW = 3e-5, 1e-3, 5e-2
_SMALL = 2  # what a limit is shrunk to, so that a short probe passes it
_LIMIT = re.compile("window|chunk|local|span|cap|cl[ia]m?p|limit")
_SCALARS = (bool, int, float, str, type(None))


@dataclass
class Proof:
    cases: dict[Hashable, tuple[Form, Layout]] = field(default_factory=dict)  # by the kind of call
    probes: list[tuple[Probe, Form]] = field(default_factory=list)
    trains: bool = True
    drops_weights: bool = False
    reads: set[Path] = field(default_factory=set)  # the settings that the layer's forward depends on

    @property
    def form(self) -> Any:
        """The one that matched first."""
        return self.probes[0][1]


@contextmanager
def isolated() -> Iterator[None]:
    """Probes run with no forced backend, recorder or AMP, and leave every random state as it was."""
    cpu = paddle.base.core.default_cpu_generator()
    states = paddle.get_rng_state(), cpu.get_state(), np.random.get_state(), random.getstate()
    try:
        with in_scope((None, ())), paddle.amp.auto_cast(False), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        paddle.set_rng_state(states[0])
        cpu.set_state(states[1])
        np.random.set_state(states[2])
        random.setstate(states[3])


class Prover:
    """Layers that are alike in all that their forward reads share the seeded probes."""

    def __init__(self) -> None:
        self._proved: list[tuple[Layer, Sequence[Form], set[Path], Proof | Declined]] = []

    def prove(self, layer: Layer, forms: Sequence[Form]) -> Proof:
        """Raises `Declined` if no form matches the layer."""
        for name in weights_in(layer):
            if not any(f"{name}.".startswith(f"{known}.") for known in forms[0].accounted):
                raise Declined(f"its {name.removesuffix('.weight')} is not part of any fused form")
        outcome = self._on_seeded_weights(layer, forms)
        if isinstance(outcome, Declined):
            raise outcome
        probe, form = outcome.probes[0]
        if form.made_of_parts:  # it has no weights of its own, and each part has been proved on its own
            return outcome
        narrow = any(map(compute_dtype_of, layer.sublayers(True)))
        with Twin(layer, seeded=False) as twin:
            trial = Trial(twin, forms, _NARROW if narrow else _TRAINED)
            trial.require(form, probe.shortest(), "on its own weights, ")
        return outcome

    def _on_seeded_weights(self, layer: Layer, forms: Sequence[Form]) -> Proof | Declined:
        outcome: Proof | Declined
        for other, other_forms, reads, outcome in self._proved:
            if type(other) is type(layer) and other_forms == forms and _alike(layer, other, reads):
                return outcome
        with Twin(layer, seeded=True) as twin:
            trial = Trial(twin, forms, _SEEDED)
            try:
                outcome = trial.search(layer)
            except Declined as reason:
                outcome = Declined(*reason.args)
            self._proved.append((layer, forms, trial.proof.reads, outcome))
        return outcome


class Trial:
    def __init__(self, twin: Twin, forms: Sequence[Form], tolerance: float) -> None:
        self.twin, self.forms, self.proof = twin, list(forms), Proof()
        self.signature = Signature(twin.layer, forms[0].arguments)
        self.like = next(_tensors([*twin.layer.parameters(), *twin.layer.buffers(), paddle.empty([1])]))
        self.tolerance = tolerance if self.like.place.is_cpu_place() else _NARROW
        self.may_drop_weights = getattr(forms[0], "attention", None) is forms[0]
        self.failure = ""
        self._kind: Hashable = None  # of the last probe
        self._excused: set[Hashable] = set()

    def search(self, layer: Layer) -> Proof:
        proof = self.proof
        for probe in self.forms[0].probes(layer, self.signature):
            if isinstance(form := self.match(self.forms, probe), Form):
                self.forms.sort(key=lambda x: x is not form)
                proof.probes.append((probe, form))
            elif form is False and not probe.optional:
                raise Declined(self.failure)
        if not proof.probes:
            raise Declined(self.failure)
        paths = {(form, probe.path()): probe for probe, form in reversed(proof.probes)}
        for (form, _), probe in paths.items():
            for variation in probe.variations(form):
                self.require(form, variation)
            proof.trains = proof.trains and bool(self.match([form], probe, training=True))
        for path in self.twin.writes:
            raise Declined(f"its forward keeps state in {'.'.join(path)}")
        for path, small in _limits(layer, proof):
            for (form, _), probe in paths.items():
                self.require(
                    form, replace(probe, settings={path: small}, optional=False), f"with a small {path[-1]}, "
                )
        return proof

    def require(self, form: Form, probe: Probe, condition: str = "") -> None:
        """A call that the layer itself refuses is no evidence, and is not served."""
        if self.match([form], probe) is False and self._kind not in self._excused:
            if not probe.optional:
                raise Declined(condition + self.failure)
            self._excused.add(self._kind)

    def match(self, forms: Sequence[Form], probe: Probe, training: bool = False) -> Form | bool | None:
        """The first form that gives what the layer does; False if none does; None if the layer raises."""
        settings = dict(probe.settings)
        if getattr(probe, "new_cache", None):  # any layer's entry in a cache is as good as the first
            settings |= {
                (*path, "layer_idx"): 0 for path, x in absorbed(self.twin.layer) if "layer_idx" in vars(x)
            }
        backward = training and forms[0].has_gradient
        with self.twin.changed(settings, training), paddle.set_grad_enabled(backward):
            try:
                self.twin.reads.clear()
                self._kind, layout, expected = self.observe(forms[0], probe, backward, None)
            except Exception as error:
                self.failure = self.failure or f"its forward refuses {probe}: {error!r:.120}"
                return None
            finally:
                self.proof.reads |= self.twin.reads - settings.keys()
            for form in forms:
                try:
                    found = self.observe(form, probe, backward, [layout])[2]
                except Exception:
                    continue
                if len(found) == len(expected) and all(map(self._close, found, expected)):
                    self.proof.cases.setdefault(self._kind, (form, layout))
                    return form
        if self.proof.probes or not self.failure.startswith("it differs"):
            self.failure = f"it differs from the fused form on {probe}"
        return False

    def observe(
        self, form: Form, probe: Probe, backward: bool, fused: list[Layout] | None
    ) -> tuple[Hashable, Layout, list[np.ndarray]]:
        """Every tensor in the result and, since a forward may write to them, in the arguments."""
        layer, arguments = self.twin.layer, probe.arguments(form, self.like)
        x, keywords = arguments["x"], self.signature.spell(arguments)
        x.stop_gradient = not backward
        call: Any = self.signature.bind((x,), keywords)
        if call is None:
            raise TypeError(f"it needs {', '.join(self.signature.required - self.signature.known)}")
        if fused is None:
            kind = form.kind(layer, call)
            result = type(layer).forward(layer, x, **keywords)
            layout = _layout(result)
            if layout and self.may_drop_weights and len(layout) > 1 and isinstance(result[1], Tensor):
                # Eager attention may give its weights unasked. The fused gives None, as in Transformers.
                self.proof.drops_weights = True
                result, layout = (result[0], None, *result[2:]), (layout[0], None, *layout[2:])
        else:
            kind, (layout,) = None, fused
            call.layout = layout
            result = form.run(layer, call)
        seen = [result, x, call.get("past_key_value")]
        if backward:
            output = next(_tensors(result))
            output.backward(to_device_of(x, noise(7, *output.shape)))
            seen.append(x.grad.flatten())
        return kind, layout, [y.detach().contiguous().numpy() for y in _tensors(seen)]

    def _close(self, found: np.ndarray, expected: np.ndarray) -> bool:
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            return False
        rows = -1 if expected.shape[-1] > 7 else None  # a few values may all be small by chance
        bound = self.tolerance * np.abs(expected).max(axis=rows, keepdims=True, initial=0)
        return bool(((np.abs(found - expected) <= bound) | ~np.isfinite(bound)).all())


def reads_weights(parent: Layer, attention: Layer, proof: Proof) -> bool:
    """Whether `parent` makes use of the weights that its attention gives unasked."""
    (probe, form), name = proof.probes[0], next(k for k, x in parent.named_children() if x is attention)
    results = []
    with suppress(Exception), Twin(parent, seeded=True) as twin:
        trial = Trial(twin, [form], _SEEDED)
        trial.may_drop_weights = False
        for _ in range(2):
            results.append([x.tobytes() for x in trial.observe(form, probe, False, None)[2]])
            getattr(twin.layer, name).register_forward_post_hook(lambda _, x, y: (y[0], None, *y[2:]))
    return results[:1] != results[1:]


def _layout(result: Any) -> Layout:
    if isinstance(result, Tensor):
        return None
    if type(result) is not tuple:
        raise TypeError(f"it returns a {type(result).__name__}")
    return ("output", *(None if y is None else "cache" for y in result[1:]))


def _tensors(x: Any) -> Iterator[Tensor]:
    if isinstance(x, Tensor):
        yield x
    else:
        for member in (
            x if isinstance(x, list | tuple) else () if callable(x) else getattr(x, "__dict__", {}).values()
        ):
            yield from _tensors(member)


def _limits(layer: Layer, proof: Proof) -> Iterator[tuple[Path, Any]]:
    """The large numbers that the forward reads, apart from the layer's sizes, each with a small one.

    If one is a window or a cap that no probe reaches, the small one shows it.
    """
    form = proof.form
    parts = form, getattr(form, "attention", form), getattr(form, "mlp", form)
    counts = [n for x in parts for n in vars(x).values() if type(n) is int]
    sizes = {*counts, *map(math.sqrt, counts), *(n for x in weights_in(layer).values() for n in x.shape)}

    def shrunk(name: str, x: Any) -> Any:
        if isinstance(x, Tensor | np.ndarray):
            raise Declined(f"its forward reads the tensor {name}, which is not part of any fused form")
        if type(x) in (dict, list, tuple):
            entries = x.items() if isinstance(x, dict) else enumerate(x)
            small = {key: shrunk(f"{name} {key}", entry) for key, entry in entries}
            return small if isinstance(x, dict) else type(x)(small.values())
        is_size = (x in sizes or re.search("idx|section", name)) if type(x) in (int, float) else True
        large = type(x) in (int, float) and 8 < abs(x) < math.inf
        return type(x)(math.copysign(_SMALL, x)) if large and (_LIMIT.search(name) or not is_size) else x

    for path in sorted(proof.reads):
        value = getattr(follow(layer, path[:-1]), path[-1], None)
        if (small := shrunk(path[-1], value)) != value:
            yield path, small


def _alike(layer: Layer, other: Layer, reads: set[Path]) -> bool:
    def structure(x: Layer) -> list[Any]:
        shapes = [(name, parameter.shape) for name, parameter in weights_in(x).items()]
        return [*shapes, *((path, type(part)) for path, part in absorbed(x))]

    def setting(x: Layer, path: Path) -> Any:
        value: Any = getattr(follow(x, path[:-1]), path[-1], None)
        value = getattr(value, "__func__", value)
        # Each layer may make its own lambda, as LoRA's do for no dropout.
        is_pure = isinstance(value, FunctionType) and not (value.__closure__ or value.__defaults__)
        return value.__code__ if is_pure and not value.__kwdefaults__ else value

    try:
        return structure(layer) == structure(other) and all(
            same_setting(setting(layer, path), setting(other, path)) for path in reads
        )
    except AttributeError:  # one has a config that the other lacks
        return False


def same_setting(a: Any, b: Any) -> bool:
    if type(a) is type(b) and type(a) in (list, tuple):
        return len(a) == len(b) and all(map(same_setting, a, b))
    return a is b or (isinstance(a, _SCALARS) and type(a) is type(b) and a == b)
