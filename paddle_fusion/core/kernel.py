"""How a backend states what it runs, and under which limits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from paddle import Tensor

from paddle_fusion.core.tensors import FLOAT_DTYPES, TENSOR_TYPES, dtype_name, is_empty, needs_gradient


@dataclass(frozen=True)
class Call:
    """One validated call. The operator's arguments read as attributes: `call.q`, `call.causal`."""

    device: str
    arguments: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        try:
            return self.arguments[name]
        except KeyError:
            raise AttributeError(name) from None

    def tensors(self, *names: str) -> Iterator[tuple[str, Tensor]]:
        """The tensors among the named arguments (by default, all), those inside tuples included."""
        for name in names or self.arguments:
            value = self.arguments[name]
            for item in value if isinstance(value, tuple) else (value,):
                if isinstance(item, TENSOR_TYPES):
                    yield name, item

    def has_empty_tensor(self) -> bool:
        return any(is_empty(x) for _, x in self.tensors())


# Returns why a call is out of bounds, or None. Dispatch caches the answer, so a limit may read
# shapes, dtypes, places, `stop_gradient` and options, but never a tensor's values.
Constraint = Callable[[Call], str | None]


@dataclass(frozen=True)
class Kernel:
    """`run` takes the operator's arguments by position, already validated.

    `run_empty`, if given, takes its place when a tensor has no elements.
    """

    run: Callable[..., Any]
    limits: tuple[Constraint, ...] = ()
    run_empty: Callable[..., Any] | None = None

    def function_for(self, call: Call) -> Callable[..., Any]:
        return self.run_empty if self.run_empty and call.has_empty_tensor() else self.run

    def unsupported_reason(self, call: Call) -> str | None:
        return next((reason for limit in self.limits if (reason := limit(call))), None)


def require(holds: Callable[[Call], bool], reason: str) -> Constraint:
    return lambda call: None if holds(call) else reason


def dtypes(*supported: str, of: tuple[str, ...] = ()) -> Constraint:
    """The floating-point tensors named in `of` (by default, all) have one of these dtypes."""

    def limit(call: Call) -> str | None:
        for name, x in call.tensors(*of):
            if dtype_name(x) in FLOAT_DTYPES and dtype_name(x) not in supported:
                return f"{name} is {dtype_name(x)}, and the kernel takes {', '.join(supported)}"
        return None

    return limit


def no_gradient(*names: str) -> Constraint:
    """The kernel has no gradient for the named arguments (by default, for any)."""

    def limit(call: Call) -> str | None:
        for name, x in call.tensors(*names):
            if needs_gradient(x):
                return f"{name} needs a gradient, and the kernel has none for it"
        return None

    return limit
