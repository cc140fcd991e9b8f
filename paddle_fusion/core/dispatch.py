"""Which backend serves a call, and why."""

from __future__ import annotations

import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from paddle_fusion import backends
from paddle_fusion.core.device import device_of, only_cpu_exists
from paddle_fusion.core.kernel import Call
from paddle_fusion.native import loader

_MAX_DECISIONS = 2048  # per operator; decoding makes a new signature for every cache length
_grad_enabled = paddle.base.core._has_grad
_ONLY_CPU = only_cpu_exists()  # then signatures skip the place, which takes 2 µs a tensor to read

OPERATORS: dict[str, Operator] = {}

# `to_static` calls such a function as it is. Paddle 3.0 loses the keyword-only defaults of one it rewrites.
untraced = paddle.jit.not_to_static


@dataclass(frozen=True)
class Explanation:
    """The backend chosen for one call, and why each one before it was not."""

    operator: str
    device: str
    backend: str
    rejected: dict[str, str]

    def __str__(self) -> str:
        lines = [f"{self.operator} on {self.device}: served by {self.backend}"]
        return "\n".join(lines + [f"  not {name}: {reason}" for name, reason in self.rejected.items()])


def _backend_named(name: object, source: str) -> str:
    if not isinstance(name, str) or name.strip().lower() not in backends.PRIORITY:
        raise ValueError(f"{source} is {name!r}; expected one of {', '.join(backends.PRIORITY)}")
    return name.strip().lower()


def _backend_from_environment() -> str | None:
    name = os.environ.get("PADDLE_FUSION_BACKEND", "").strip()
    return None if name.lower() in ("", "auto") else _backend_named(name, "PADDLE_FUSION_BACKEND")


_forced: ContextVar[str | None] = ContextVar("backend", default=_backend_from_environment())  # noqa: B039
_observers: ContextVar[tuple[Callable[[Explanation], None], ...]] = ContextVar("observers", default=())


def _signature(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Everything that validation and limits may read. Types count, since 1 == 1.0 == True."""
    return tuple(
        [
            (x.dtype, x.stop_gradient, _ONLY_CPU or x.place, *x.shape)
            if isinstance(x, Tensor)
            else (_signature(x) if type(x) is tuple else x, type(x))
            for x in arguments
        ]
    )


class Operator:
    """An operator's entry to dispatch, named and typed by the function that validates it.

    `composition` spells the operator out in other operators. It runs where no backend has a kernel
    for the whole, so that each part still reaches its device's best kernel.
    """

    def __init__(self, check: Callable[..., None], composition: Callable[..., Any] | None = None) -> None:
        self.name = check.__name__.removeprefix("_check_")
        self.composition = composition
        self._check = check
        self._parameters = tuple(inspect.signature(check).parameters)
        self._decisions: dict[Any, tuple[Callable[..., Any], Explanation | None]] = {}
        OPERATORS[self.name] = self

    @untraced
    def run(self, *arguments: Any) -> Any:
        forced = _forced.get()
        if isinstance(arguments[0], Tensor) and paddle.in_dynamic_mode():
            key = (forced, loader.signature(*arguments) or (_grad_enabled(), _signature(arguments)))
            try:
                decision = self._decisions.get(key)
            except TypeError:  # an unhashable argument, which validation will name
                decision = self._decide(arguments, forced)
            if decision is None:
                if len(self._decisions) >= _MAX_DECISIONS:
                    self._decisions.clear()
                decision = self._decisions[key] = self._decide(arguments, forced)
        else:
            decision = self._decide(arguments, forced)
        function, explanation = decision
        if explanation is not None:
            for observe in _observers.get():
                observe(explanation)
        return function(*arguments)

    def _decide(
        self, arguments: tuple[Any, ...], forced: str | None
    ) -> tuple[Callable[..., Any], Explanation | None]:
        self._check(*arguments)
        call = Call(device_of(arguments[0]), dict(zip(self._parameters, arguments, strict=True)))
        self._check_one_place(call)
        rejected = {}
        for backend in [forced] if forced else backends.candidates(call.device):
            if not backends.serves_device(backend, call.device):
                rejected[backend] = f"the tensors are on {call.device}"
            elif (kernel := backends.kernel_of(backend, self.name)) is None:
                rejected[backend] = f"it has no {self.name} kernel"
            elif reason := kernel.unsupported_reason(call):
                rejected[backend] = reason
            else:
                return kernel.function_for(call), Explanation(self.name, call.device, backend, rejected)
        if self.composition is not None:
            return self.composition, None
        reasons = "; ".join(f"backend {name!r} cannot: {reason}" for name, reason in rejected.items())
        raise ValueError(f"{self.name} was not served: {reasons}")

    def _check_one_place(self, call: Call) -> None:
        places = [(name, x.place) for name, x in call.tensors() if isinstance(x, Tensor)]
        for name, place in places[1:]:
            if not place._equals(places[0][1]):
                raise ValueError(f"{name} is on {place}; expected {places[0][1]}, as {places[0][0]} is")


def forget_decisions() -> None:
    """Empties the cache, after anything that changes what a backend can serve."""
    for operator in OPERATORS.values():
        operator._decisions.clear()


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Within the block, in this thread, the named backend serves every call or the call raises."""
    with _setting(_forced, _backend_named(name, "backend")):
        yield


@contextmanager
def record_backends() -> Iterator[Counter[tuple[str, str]]]:
    """Counts the calls made within the block, by (operator, backend)."""
    served: Counter[tuple[str, str]] = Counter()

    def count(explanation: Explanation) -> None:
        served[explanation.operator, explanation.backend] += 1

    with _setting(_observers, (*_observers.get(), count)):
        yield served


class _Decided(BaseException):
    """Unwinds from the first decision, before any kernel runs."""


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Says which backend would serve `function(*args, **kwargs)`, without running the kernel.

    For a function or layer that calls several operators, it explains the first.
    """

    def stop(explanation: Explanation) -> None:
        raise _Decided(explanation)

    try:
        with _setting(_observers, (stop,)):
            function(*args, **kwargs)
    except _Decided as decided:
        chosen: Explanation = decided.args[0]
        return Explanation(chosen.operator, chosen.device, chosen.backend, dict(chosen.rejected))
    raise TypeError(f"function is {function!r}, which calls no paddle_fusion operator")
