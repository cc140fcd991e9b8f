"""Computes a test case's expected results in float64, and the error tolerance for each."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .numerics import EPSILON, Array, Result, round_to
from .operators import OPERATORS
from .spec import Case


def evaluate(operator: str, arguments: dict[str, Any], dtype: str = "float64") -> Result:
    """The reference or, in another dtype, the naive formula."""
    r = partial(round_to, dtype=dtype)
    with np.errstate(all="ignore"):
        inputs = {
            name: r(x) if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x
            for name, x in arguments.items()
        }
        outputs, backward = OPERATORS[operator].formula(r, **inputs)

    def gradients(*incoming: Array) -> dict[str, Array]:
        with np.errstate(all="ignore"):
            return {name: r(x) for name, x in backward(*map(r, incoming)).items()}

    return outputs, gradients


class Target(NamedTuple):
    """What one output or gradient must be."""

    exact: Array
    dtype: str
    bound: float

    def error(self, actual: Array) -> float:
        """The largest difference; inf if the shape differs, or where the NaNs and infinities lie."""
        finite = np.isfinite(self.exact)
        if actual.shape != self.exact.shape or not np.array_equal(actual[~finite], self.exact[~finite], True):
            return math.inf
        worst = float(np.abs(actual[finite] - self.exact[finite]).max(initial=0))
        return math.inf if math.isnan(worst) else worst


def target(exact: Array, naive: Array, dtype: str, computed_in: str, is_gradient: bool = False) -> Target:
    """Allows twice the naive formula's error (three times for a gradient), plus a rounding floor.

    The floor is one step of `dtype` and a few of the arithmetic's own precision. A gradient can be
    a difference of terms near 1 that cancel, so the second part does not shrink with it.
    """
    if dtype not in EPSILON:  # indices
        return Target(exact, dtype, 0.0)

    def largest(x: Array) -> float:
        return float(np.abs(x[np.isfinite(x)]).max(initial=0))

    with np.errstate(all="ignore"):
        size, naive_error = largest(exact), largest(naive - exact)
    arithmetic = 256 * EPSILON["float64"] if computed_in == "float64" else 16 * EPSILON["float32"]
    floor = EPSILON[dtype] * size + arithmetic * max(size, is_gradient)
    return Target(exact, dtype, (3 if is_gradient else 2) * naive_error + floor)


class Expectation(NamedTuple):
    """One case in one dtype. Floating-point arrays are float32 or float64, exact in their `dtypes`."""

    inputs: dict[str, Array]
    dtypes: dict[str, str]
    outputs: list[Target]
    incoming: list[Array]  # one gradient per output, exact in that output's dtype
    gradients: dict[str, Target]


def expect(case: Case, dtype: str, gradients: bool = False) -> Expectation:
    """The inputs and right answers of a case whose first input has this dtype."""
    dtypes = {name: spec.dtype or dtype for name, spec in case.tensors.items()}
    with np.errstate(over="ignore"):
        inputs = {
            name: round_to(x, dtypes[name]) if dtypes[name] in EPSILON else x
            for name, x in case.arrays().items()
        }
    (exact, backward), (naive, naive_backward) = (
        evaluate(case.operator, inputs | case.options, precision) for precision in ("float64", dtype)
    )
    other_dtypes = OPERATORS[case.operator].output_dtypes(dtypes)
    kinds = [other_dtypes.get(i, dtype) for i in range(len(exact))]
    outputs = [target(*triple, dtype) for triple in zip(exact, naive, kinds, strict=True)]
    if not gradients:
        return Expectation(inputs, dtypes, outputs, [], {})
    random = np.random.default_rng(0)
    incoming = [round_to(random.standard_normal(y.exact.shape), y.dtype) for y in outputs]
    right, rough = backward(*incoming), naive_backward(*incoming)
    wanted = {name: target(right[name], rough[name], dtypes[name], dtype, True) for name in case.trainable}
    return Expectation(inputs, dtypes, outputs, incoming, wanted)
