"""The `Operator` base class, and dispatch: choosing a backend for each call and explaining the choice."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar

from paddle import Tensor, in_dynamic_mode
from typing_extensions import dataclass_transform

from paddle_fusion.core import threads
from paddle_fusion.core.device import device_of
from paddle_fusion.core.kernel import Backend, Constraint, DirectCall
from paddle_fusion.core.tensors import TENSOR_TYPES, in_the_graph, is_auto_parallel, is_empty
from paddle_fusion.native import framework, loader

_MAX_DECISIONS = 2048  # per operator; decoding makes a new signature for every cache length

OPERATORS: dict[str, type[Operator]] = {}
BACKENDS: dict[str, Backend] = {}  # best first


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


# The function that serves a signature; a composition has no explanation of its own.
Decision = tuple[Callable[[Any], Any], Explanation | None, DirectCall | None]

Observer = Callable[[Explanation], None]

# The backend that is forced, and who hears of each call: in this context, or else in the whole process.
Scope = tuple[str | None, tuple[Observer, ...]]
_scope: ContextVar[Scope] = ContextVar("scope")
_process_scope: Scope = (None, ())


def register_backends(backends: Sequence[Backend]) -> None:
    BACKENDS.update({backend.name: backend for backend in backends})


def apply_backend_variable() -> None:
    global _process_scope
    name = os.environ.get("PADDLE_FUSION_BACKEND", "").strip()
    if name.lower() not in ("", "auto"):
        _process_scope = (_backend_named(name, "PADDLE_FUSION_BACKEND"), ())


def _backend_named(name: object, source: str) -> str:
    if not isinstance(name, str) or name.strip().lower() not in BACKENDS:
        raise ValueError(f"{source} is {name!r}; expected one of {', '.join(BACKENDS)}")
    return name.strip().lower()


def candidates(device: str) -> list[Backend]:
    """The backends that automatic dispatch tries on a device, best first."""
    return [backend for backend in BACKENDS.values() if backend.automatic and backend.serves_device(device)]


def _signature(x: object) -> Any:
    """Everything that validation and constraints may read. Types count, since 1 == 1.0 == True."""
    if isinstance(x, Tensor):
        return x.dtype, x.stop_gradient, x.is_dense(), framework.ONLY_CPU_EXISTS or x._place_str, *x.shape
    if isinstance(x, tuple):
        return tuple([_signature(item) for item in x]), tuple
    return getattr(x, "signature", x), type(x)  # a model has one, so that the cache does not keep it alive


# The same as bytes, several times quicker; None for an argument of a type that it does not know.
_native_signature = loader.kernels.signature or (lambda *_: None)
_run_decided = loader.kernels.run_decided or (lambda *_: None)


@dataclass_transform(eq_default=False)
class Operator:
    """One call of an operator. A subclass is a dataclass whose fields are the operator's parameters.

    It defines `check`, and these as it has them:
    - `fallback()`: the operator in pure Paddle, differentiable, on any device;
    - or else `compose()`: the operator in other operators. It runs where no backend has a kernel for the
      whole, so that each part still reaches its device's best kernel;
    - `native(run)` and `native_constraints`: the call of our own kernels (see `ops.native`). If it does
      more than hand its arguments to `run` and return the outputs, `native_is_direct` is False.

    Its tensors are on one device. Those in `host_fields`, which steer the work, may be on the CPU instead.
    """

    name: ClassVar[str]
    native_constraints: ClassVar[tuple[Constraint, ...]] = ()
    native_is_direct: ClassVar[bool] = True
    host_fields: ClassVar[tuple[str, ...]] = ()
    _parameters: ClassVar[tuple[str, ...]]
    _decisions: ClassVar[dict[Any, Decision]]

    def __init_subclass__(cls, name: str) -> None:
        record: Any = cls
        cls._parameters = tuple(field.name for field in dataclasses.fields(dataclass(eq=False)(record)))
        cls.name, cls._decisions = name, {}
        OPERATORS[name] = cls

    def check(self) -> None:
        """Raises ValueError or TypeError. Its verdict is cached, so it may not read a tensor's values."""
        raise NotImplementedError

    @classmethod
    def run(cls, *arguments: Any) -> Any:
        """Computes the operator, given a value for each field."""
        forced, observers = _scope.get(_process_scope)
        if in_dynamic_mode():
            result = _run_decided(cls, arguments, cls._decisions, forced, observers)
            if result is not None:
                return result
        call = cls(*arguments)
        function, explanation, _ = call._decide_once(forced, arguments)
        if explanation is not None:
            for observe in observers:
                observe(explanation)
        if not in_dynamic_mode():
            call = cls(*map(in_the_graph, arguments))
        return function(call)

    @classmethod
    def arguments(cls, call: Operator) -> list[Any]:
        """The values in `call` of this operator's fields."""
        return [getattr(call, name) for name in cls._parameters]

    @property
    def device(self) -> str:
        return device_of(self.arguments(self)[0])

    def tensors(self, *names: str) -> list[tuple[str, Tensor]]:
        """The tensors among the named arguments (by default, all), those inside tuples included."""
        return [(name, x) for name in names or self._parameters for x in _tensors_in(getattr(self, name))]

    def is_eager(self) -> bool:
        """Whether every tensor is dense and holds its values, as the kernels' module needs."""
        return in_dynamic_mode() and all(isinstance(x, Tensor) and x.is_dense() for _, x in self.tensors())

    def has_empty_tensor(self) -> bool:
        return any(is_empty(x) for _, x in self.tensors())

    def _decide_once(self, forced: str | None, arguments: tuple[object, ...]) -> Decision:
        if not (isinstance(arguments[0], Tensor) and in_dynamic_mode()):
            return self._decide(forced)
        key = _native_signature(forced, arguments) or (
            forced,
            framework.is_grad_enabled(),
            _signature(arguments),
        )
        try:
            decision = self._decisions.get(key)
        except TypeError:  # an unhashable argument, which validation will name
            return self._decide(forced)
        if decision is None:
            if len(self._decisions) >= _MAX_DECISIONS:
                self._decisions.clear()
            decision = self._decisions[key] = self._decide(forced)
        return decision

    def _decide(self, forced: str | None) -> Decision:
        for name, x in self.tensors():
            if is_auto_parallel(x):
                raise TypeError(f"{name} is an auto-parallel DistTensor; expected an ordinary tensor")
        self.check()
        self._check_one_place()
        threads.update_default()
        device, rejected = self.device, {}
        for backend in [BACKENDS[forced]] if forced else candidates(device):
            if not backend.serves_device(device):
                rejected[backend.name] = f"the tensors are on {device}"
            elif (kernel := backend.kernels.get(type(self))) is None:
                rejected[backend.name] = f"it has no {self.name} kernel"
            elif reason := kernel.unsupported_reason(self):
                rejected[backend.name] = reason
            else:
                function, direct = kernel.bind(self)
                return function, Explanation(self.name, device, backend.name, rejected), direct
        if compose := getattr(type(self), "compose", None):
            return compose, None, None
        reasons = "; ".join(f"backend {name!r} cannot: {reason}" for name, reason in rejected.items())
        raise ValueError(f"{self.name} was not served: {reasons}")

    def _check_one_place(self) -> None:
        if framework.ONLY_CPU_EXISTS:
            return
        # Paddle's fallback for a kernel that a plugin lacks leaves an empty result on the CPU.
        places = [(name, x.place) for name, x in self.tensors() if isinstance(x, Tensor) and 0 not in x.shape]
        places = [(name, at) for name, at in places if not (name in self.host_fields and at.is_cpu_place())]
        for name, place in places[1:]:
            if not place._equals(places[0][1]):
                raise ValueError(f"{name} is on {place}; expected {places[0][1]}, as {places[0][0]} is")


def _tensors_in(x: object) -> list[Tensor]:
    if isinstance(x, tuple):
        return [tensor for item in x for tensor in _tensors_in(item)]
    return [x] if x is not None and isinstance(x, TENSOR_TYPES) else []


def forget_decisions() -> None:
    """Empties the cache, after anything that changes what a backend can serve."""
    for operator in OPERATORS.values():
        operator._decisions.clear()


def current_scope() -> Scope:
    return _scope.get(_process_scope)


@contextmanager
def in_scope(scope: Scope) -> Iterator[None]:
    """Carries what `use_backend` and `record_backends` set in one thread over to another."""
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def _scoped(backend: str | None = None, observers: tuple[Observer, ...] = ()) -> AbstractContextManager[None]:
    forced, present = current_scope()
    return in_scope((backend or forced, observers + present))


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Within the block, in this thread, the named backend serves every call or the call raises."""
    with _scoped(_backend_named(name, "backend")):
        yield


@contextmanager
def record_backends() -> Iterator[Counter[tuple[str, str]]]:
    """Counts the calls made within the block, by (operator, backend)."""
    served: Counter[tuple[str, str]] = Counter()

    def count(explanation: Explanation) -> None:
        served[explanation.operator, explanation.backend] += 1

    with _scoped(observers=(count,)):
        yield served


class _Decided(BaseException):
    """Unwinds from the first decision, before any kernel runs."""


def explain(function: Callable[..., Any], *args: object, **kwargs: object) -> Explanation:
    """Says which backend would serve `function(*args, **kwargs)`, without running the kernel.

    For a function or layer that calls several operators, it explains the first.
    """

    def stop(explanation: Explanation) -> None:
        raise _Decided(explanation)

    try:
        with _scoped(observers=(stop,)):
            function(*args, **kwargs)
    except _Decided as decided:
        chosen: Explanation = decided.args[0]
        return Explanation(chosen.operator, chosen.device, chosen.backend, dict(chosen.rejected))
    raise TypeError(f"function is {function!r}, which calls no paddle_fusion operator")
