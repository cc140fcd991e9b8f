"""The types with which a backend declares its kernels and the constraints on each."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from paddle_fusion.core.tensors import FLOAT_DTYPES, dtype_name, needs_gradient

# Given a validated call, an `Operator`, returns why it is out of bounds, or None. Dispatch caches the answer,
# so a constraint may read shapes, dtypes, places, `stop_gradient` and options, but never a tensor's values.
Constraint = Callable[[Any], str | None]


class DirectCall(NamedTuple):
    """A call that comes down to one function of the kernels' module, which then makes it with no Python."""

    function: Callable[..., Any]
    positions: tuple[int | None, ...]  # of the function's inputs among the call's arguments
    options: tuple[Any, ...]
    wanted: int
    returns_tuple: bool  # of every output made, or else the first


@dataclass(frozen=True)
class Kernel:
    """`run(call)` computes a validated call that meets the constraints."""

    run: Callable[..., Any]
    constraints: tuple[Constraint, ...] = ()

    def bind(self, call: object) -> tuple[Callable[[Any], Any], DirectCall | None]:
        """What serves every call of this one's signature, and its form without Python if it has one."""
        return self.run, None

    def unsupported_reason(self, call: object) -> str | None:
        for constraint in self.constraints:
            if reason := constraint(call):
                return reason
        return None


@dataclass(frozen=True)
class Backend:
    """`devices` are the types that it serves, None for all. If not `automatic`, it serves only when named."""

    name: str
    devices: tuple[str, ...] | None
    kernels: Mapping[type, Kernel]  # by the operator's class
    automatic: bool = True

    def serves_device(self, device: str) -> bool:
        return self.devices is None or device in self.devices


def require(holds: Callable[[Any], bool], reason: str) -> Constraint:
    return lambda call: None if holds(call) else reason


NOT_EMPTY = require(lambda call: not call.has_empty_tensor(), "a tensor is empty")


def dtypes(*supported: str) -> Constraint:
    """Every floating-point tensor has one of these dtypes."""

    def constraint(call: Any) -> str | None:
        for name, x in call.tensors():
            if dtype_name(x) in FLOAT_DTYPES and dtype_name(x) not in supported:
                return f"{name} is {dtype_name(x)}, and the kernel takes {', '.join(supported)}"
        return None

    return constraint


def no_gradient(*names: str) -> Constraint:
    """The kernel has no gradient for the named arguments (by default, for any)."""

    def constraint(call: Any) -> str | None:
        for name, x in call.tensors(*names):
            if needs_gradient(x):
                return f"{name} needs a gradient, and the kernel has none for it"
        return None

    return constraint
