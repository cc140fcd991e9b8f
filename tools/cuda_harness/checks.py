"""What the kernels must get right, on a GPU and on host threads alike. A check returns its faults."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from . import cases, inputs, reference, spec
from .arena import Arena, Memory
from .interface import ITEM_SIZES, Library
from .operators import Operators, Tensor

Check = Callable[[Library, Memory, str], list[str]]
_NO_GRADIENT = ("cos", "sin", "key_cos", "key_sin", "logits")


def _own_cases() -> Iterator[Any]:
    """Shapes at which the CUDA kernels change course."""
    case, normal, ids, tables = spec.case, inputs.normal, inputs.ids, inputs.tables
    # Teams of part of a warp, of three warps and of a whole block; then rows taken in chunks.
    for rows, width in ((300, 128), (23, 1536), (5, 8192), (3, 32776), (5, 2051), (0, 2051)):
        x, weight = normal(rows, width), inputs.weight(width)
        yield case("rms_norm", f"{rows}x{width}", x=x, weight=weight)
        yield case("add_rms_norm", f"{rows}x{width}", x=x, residual=x, weight=weight)
    yield case("rms_norm", "float16-weight", x=normal(4, 40), weight=inputs.weight(40, "float16"))
    yield case("swiglu", "merged-blocks", x=normal(37, 272))
    yield case("geglu", "exact-vectors", x=normal(9, 80, spread=3), y=normal(9, 80), approximate="none")
    heads = {"q": normal(2, 9, 7, 56), "k": normal(2, 9, 1, 56)}
    merged = {"qkv": normal(2, 5, 14 * 32), "num_heads": 10, "num_kv_heads": 2}
    for style, interleaved in (("halves", False), ("pairs", True)):
        for width in (16, 24, 56):
            options = {**heads, **tables(2, 9, width), "interleaved": interleaved}
            yield case("rope", f"{style}-{width}-of-56", **options)
        options = {**merged, **tables(6, 32, dtype="float32"), "interleaved": interleaved}
        yield case("rope_qkv", f"{style}-vector-groups", **options, groups=2)
    yield case("rope", "float32-k", q=heads["q"], k=normal(2, 9, 1, 56, dtype="float32"), **tables(9, 16))
    yield case("rope", "float32-sin", **heads, **tables(9, 16) | {"sin": normal(9, 16, dtype="float32")})
    history = ids(2, 3000, least=-5, below=70001)
    yield case("repetition_penalty_", "tiles", logits=normal(2, 70001), input_ids=history, penalty=1.5)
    edges = inputs.fixed([0, 32767, 32768, 32769] * 200, "int64")
    yield case("repetition_penalty_", "tile-edges", logits=normal(32770), input_ids=edges, penalty=4.0)


def _has_kernel(case: Any) -> bool:
    return hasattr(Operators, case.operator) and not case.tensors.keys() & {"q_norm", "k_norm"}


CASES = {case.name: case for case in (*cases.CASES, *_own_cases()) if _has_kernel(case)}


class _Trial:
    """One case's inputs on the device, and its right answers."""

    def __init__(
        self, case: Any, library: Library, memory: Memory, dtype: str, misaligned: bool = False
    ) -> None:
        self.arena, self.expected = Arena(memory, misaligned), reference.expect(case, dtype, gradients=True)
        self.inputs = {
            name: self.arena.put(x, self.expected.dtypes[name]) for name, x in self.expected.inputs.items()
        }
        operator = getattr(Operators(library, self.arena.empty, memory.stream), case.operator)
        self.run = partial(operator, **self.inputs, **case.options)


def _mismatch(name: str, actual: np.ndarray, target: Any) -> list[str]:
    error = target.error(actual)
    return [f"{name} is off by {error:.3g}; the bound is {target.bound:.3g}"] if error > target.bound else []


def _against_reference(
    case: Any, misaligned: bool, library: Library, memory: Memory, dtype: str
) -> list[str]:
    trial = _Trial(case, library, memory, dtype, misaligned)
    arena, expected = trial.arena, trial.expected
    outputs, backward = trial.run()
    incoming = [arena.put(x, y.dtype) for x, y in zip(expected.incoming, expected.outputs, strict=True)]
    gradients = backward(*incoming)

    faults = []
    for i, (y, target) in enumerate(zip(outputs, expected.outputs, strict=True)):
        faults += _mismatch(f"output {i}", arena.get(y), target)
    for name, target in expected.gradients.items():
        if name not in _NO_GRADIENT:
            faults += _mismatch(f"the gradient of {name}", arena.get(gradients[name]), target)
    kept: list[tuple[Tensor, Any]] = list(zip(incoming, expected.incoming, strict=True))
    kept += [(x, expected.inputs[name]) for name, x in trial.inputs.items() if name != "logits"]
    if not all(np.array_equal(arena.get(x), before) for x, before in kept):
        faults.append("an input or an incoming gradient was changed")
    return faults + arena.stray_writes()


def _cache_write(case: Any, library: Library, memory: Memory, dtype: str) -> list[str]:
    """k and v land in the middle of a cache, whose other rows stay as they were."""
    trial, before, after = _Trial(case, library, memory, dtype), 3, 2
    q_target, *kv_targets = trial.expected.outputs
    batch, tokens, heads, size = kv_targets[0].exact.shape
    cache = [trial.arena.empty((batch, heads, before + tokens + after, size), dtype) for _ in kv_targets]
    (q,), _ = trial.run(cache=(*cache, before))
    faults = _mismatch("q", trial.arena.get(q), q_target)
    for name, buffer, target in zip(("keys", "values"), cache, kv_targets, strict=True):
        exact = np.pad(target.exact, ((0, 0), (before, after), (0, 0), (0, 0)), constant_values=np.nan)
        faults += _mismatch(name, trial.arena.get(buffer).swapaxes(1, 2), target._replace(exact=exact))
    return faults + trial.arena.stray_writes()


def _bad_positions(case: Any, library: Library, memory: Memory, dtype: str) -> list[str]:
    trial = _Trial(case, library, memory, dtype)
    positions, (rows, width) = trial.expected.inputs["position_ids"].copy(), trial.inputs["cos"].shape
    bad = [-1, rows, 2**32, -(2**63), 2**63 - 1]
    positions[0, : len(bad)] = bad
    tables = {}
    for name in ("cos", "sin"):  # between finite rows, since a guard band's NaN would look right here
        padded = trial.arena.put(np.pad(trial.expected.inputs[name], ((1, 1), (0, 0))), dtype)
        tables[name] = padded._replace(
            address=padded.address + width * ITEM_SIZES[dtype], shape=(rows, width)
        )
    outputs, _ = trial.run(position_ids=trial.arena.put(positions, "int64"), **tables)
    faults = []
    for name, y, target in zip("qk", outputs, trial.expected.outputs, strict=True):
        target.exact[0, : len(bad), :, :width] = np.nan
        faults += _mismatch(name, trial.arena.get(y), target)
    return faults + trial.arena.stray_writes()


def _bad_id(bad: int, library: Library, memory: Memory, dtype: str) -> list[str]:
    trial = _Trial(CASES["repetition_penalty_-tiles"], library, memory, dtype)
    history, (target,) = trial.expected.inputs["input_ids"].copy(), trial.expected.outputs
    history[0, 777], target.exact[0] = bad, np.nan
    (logits,), _ = trial.run(input_ids=trial.arena.put(history, "int64"))
    return _mismatch("logits", trial.arena.get(logits), target) + trial.arena.stray_writes()


def _repeatable(library: Library, memory: Memory, dtype: str) -> list[str]:
    trial = _Trial(CASES["rms_norm-many-rows"], library, memory, dtype)
    _, backward = trial.run()
    incoming = trial.arena.put(trial.expected.incoming[0], dtype)
    results = {trial.arena.get(backward(incoming)["weight"]).tobytes() for _ in range(2)}
    return [] if len(results) == 1 else ["the weight's gradient varies from run to run"]


def _checks() -> Iterator[tuple[str, Check]]:
    for name, case in CASES.items():
        yield name, partial(_against_reference, case, False)
        if case.label == "model":
            yield f"{name}-misaligned", partial(_against_reference, case, True)
        if case.operator == "rope_qkv" and "layout" not in case.options:
            yield f"{name}-into-cache", partial(_cache_write, case)
    for size, width in ((64, 32), (7, 6)):
        heads, positions = inputs.normal(2, 8, 2, size), inputs.ids(2, 8, below=11)
        case = spec.case("rope", "", q=heads, k=heads, **inputs.tables(11, width), position_ids=positions)
        yield f"rope-bad-positions-size-{size}", partial(_bad_positions, case)
    for bad in (70001, 2**32, 2**63 - 1):
        yield f"repetition_penalty_-bad-id-{bad}", partial(_bad_id, bad)
    yield "rms_norm-repeatable", _repeatable


CHECKS = dict(_checks())
