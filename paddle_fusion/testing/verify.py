"""Runs one test case on Paddle's current device, and compares the results with the reference."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

import paddle_fusion as pf
from paddle_fusion.core.tensors import dtype_name
from paddle_fusion.testing.framework import as_parameter
from paddle_fusion.testing.numerics import Array, round_to
from paddle_fusion.testing.operators import OPERATORS
from paddle_fusion.testing.reference import Expectation, Target, expect
from paddle_fusion.testing.spec import Case, Prepared


@dataclass(frozen=True)
class Verdict:
    """`error` and `bound` belong to the output or gradient that is nearest to failing."""

    error: float
    bound: float
    backends: tuple[str, ...]
    faults: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.faults


def to_tensor(x: Array, dtype: str) -> Tensor:
    """Rounds on the host, so that the device needs no kernel for it."""
    if dtype == "bfloat16":  # Paddle reads uint16 as its bits
        return paddle.to_tensor(np.array(round_to(x, dtype).view(np.uint32) >> 16, np.uint16, order="C"))
    return paddle.to_tensor(np.array(x, dtype, order="C"), dtype=dtype)


def to_array(x: Tensor) -> Array:
    """A copy of the values. NumPy has no bfloat16, so Paddle hands over its bits."""
    values = np.array(x.numpy())
    if dtype_name(x) != "bfloat16":
        return values
    return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)  # NumPy 1 widens a scalar's `<<`


def _with_parameters(case: Case, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: as_parameter(x) if case.tensors[name].parameter else x for name, x in tensors.items()}


def inputs_of(case: Case, dtype: str) -> dict[str, Tensor]:
    tensors = {name: to_tensor(x, case.tensors[name].dtype or dtype) for name, x in case.arrays().items()}
    return _with_parameters(case, tensors)


def prepare(case: Case, tensors: dict[str, Tensor]) -> Prepared:
    if own := OPERATORS[case.operator].prepare:
        return own(**tensors, **case.options)
    return Prepared(partial(getattr(pf, case.operator), **tensors, **case.options))


def call(case: Case, tensors: dict[str, Tensor]) -> list[Tensor]:
    """Calls the case's operator through the public interface, and lists its outputs."""
    prepared = prepare(case, tensors)
    result = prepared.run()
    outputs = [y for y in (result if isinstance(result, tuple) else (result,)) if y is not None]
    return outputs + list(prepared.state())


def verify(
    case: Case,
    dtype: str,
    *,
    gradients: bool = False,
    backend: str | None = None,
    expected: Expectation | None = None,
    make_tensor: Callable[[Array, str], Tensor] = to_tensor,
) -> Verdict:
    """Checks values, shapes and dtypes, and that inputs and incoming gradients are left untouched.

    `expected` saves computing the reference again; `make_tensor` may lay tensors out with other strides.
    """
    expected = expected or expect(case, dtype, gradients)
    leaves = {name: make_tensor(x, expected.dtypes[name]) for name, x in expected.inputs.items()}
    leaves = _with_parameters(case, leaves)
    trained = case.trainable if gradients else []
    for name in trained:
        leaves[name].stop_gradient = False
    tensors, overwritten = dict(leaves), OPERATORS[case.operator].overwrites
    untouched = {name: (leaves[name], x) for name, x in expected.inputs.items()}
    if overwritten:
        del untouched[overwritten]
        if overwritten in trained:  # Paddle lets nothing overwrite a leaf that needs a gradient
            tensors[overwritten] = leaves[overwritten].clone()

    with pf.use_backend(backend) if backend else nullcontext(), pf.record_backends() as served:
        outputs = call(case, tensors)
    results = {f"output {i}": pair for i, pair in enumerate(zip(outputs, expected.outputs, strict=True))}
    if overwritten:
        results[overwritten] = (tensors[overwritten], expected.outputs[0])
    if trained:
        live = [i for i, y in enumerate(outputs) if not y.stop_gradient]
        incoming = [make_tensor(expected.incoming[i], expected.outputs[i].dtype) for i in live]
        paddle.autograd.backward([outputs[i] for i in live], incoming)
        results |= {f"gradient of {name}": (leaves[name].grad, expected.gradients[name]) for name in trained}
        for i, x in zip(live, incoming, strict=True):
            untouched[f"incoming gradient {i}"] = (x, expected.incoming[i])

    faults = [
        f"{name} was changed"
        for name, (x, values) in untouched.items()
        if not np.array_equal(to_array(x), values, equal_nan=True)
    ]
    return _judge(results, faults, tuple(sorted({name for _, name in served})))


def _judge(
    results: dict[str, tuple[Tensor | None, Target]], faults: list[str], backends: tuple[str, ...]
) -> Verdict:
    margins = []
    for name, (x, target) in results.items():
        error = math.inf if x is None else target.error(to_array(x))
        if x is None:
            faults.append(f"{name} is missing")
        elif (dtype_name(x), tuple(x.shape)) != (target.dtype, target.exact.shape):
            wanted = f"{target.dtype} {list(target.exact.shape)}"
            faults.append(f"{name} is {dtype_name(x)} {list(x.shape)}; expected {wanted}")
        elif error > target.bound:
            faults.append(f"{name} is off by {error:.3g}; the bound is {target.bound:.3g}")
        margins.append((error and error / (target.bound or math.ulp(0)), error, target.bound))
    return Verdict(*max(margins)[1:], backends, tuple(faults))
