"""The data types that describe a test case and an operator under test."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .numerics import Result

Random = np.random.Generator


class Input(NamedTuple):
    """A recipe for one tensor. Without a dtype, it takes the one in which the case runs."""

    draw: Callable[[Random], Any]
    dtype: str | None = None
    trainable: bool = False
    parameter: bool = False  # a layer holds it, so it must be a Parameter to get its gradient


class Case(NamedTuple):
    """One call. Tensors and options go by the operator's own argument names."""

    operator: str
    label: str
    tensors: dict[str, Input]
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self.operator}-{self.label}"

    @property
    def trainable(self) -> list[str]:
        return [name for name, spec in self.tensors.items() if spec.trainable]

    def arrays(self) -> dict[str, Any]:
        """The same values on every call, not yet rounded to their dtypes."""
        random = np.random.default_rng(zlib.crc32(self.name.encode()))
        return {name: np.asarray(spec.draw(random)) for name, spec in self.tensors.items()}


def case(operator: str, label: str, **arguments: object) -> Case:
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Input)}
    return Case(operator, label, tensors, {name: x for name, x in arguments.items() if name not in tensors})


class Prepared(NamedTuple):
    """A call whose layer or cache is already built. Only `run` is timed, and it can be repeated."""

    run: Callable[[], Any]
    state: Callable[[], tuple[Any, ...]] = tuple  # what `run` left behind, checked as further outputs


class Operator(NamedTuple):
    """What the tests and commands know of one operator. Its functions take a case's arguments by name."""

    name: str
    formula: Callable[..., Result]  # see `numerics`
    baseline: Callable[..., Any]  # what a model writes in plain Paddle; takes only what the benchmarks need
    prepare: Callable[..., Prepared] | None = None  # unless the call is `paddle_fusion.<name>(**arguments)`
    overwrites: str | None = None  # the input that becomes the first output
    # From the inputs' dtypes by name: the outputs, by index, that do not have the first input's dtype.
    output_dtypes: Callable[[dict[str, str]], dict[int, str]] = lambda dtypes: {}
