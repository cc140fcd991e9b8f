"""Correctness checks for the CUDA kernels, on a GPU or compiled for the CPU. Each returns its failures."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from . import cases, inputs, paged, reference, spec
from .arena import Arena, Memory
from .interface import ITEM_SIZES, Library
from .operators import Operators, Tensor

Check = Callable[[Library, Memory, str], list[str]]
_NO_GRADIENT = ("cos", "sin", "key_cos", "key_sin")
_MOST_QUERIES = 64  # longer prefills are not sent to the kernel, and on host threads would take minutes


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
    # Teams of a few threads with spare ones, of a warp, and of four warps; then 64-bit loads.
    for size, width in ((16, 16), (96, 32), (128, 128), (256, 64), (255, 254), (72, 72)):
        gain = normal(size, mean=1.0, spread=0.3)
        options = {"qkv": normal(2, 3, 7 * size, spread=3), "num_heads": 5, "num_kv_heads": 1}
        options |= {"q_norm": gain, "k_norm": normal(size, dtype="float32"), **tables(3, width)}
        yield case("rope_qkv", f"norms-{width}-of-{size}", **options, interleaved=size == 96)
    history = ids(2, 3000, least=-5, below=70001)
    yield case("repetition_penalty_", "tiles", logits=normal(2, 70001), input_ids=history, penalty=1.5)
    edges = inputs.fixed([0, 32767, 32768, 32769] * 200, "int64")
    yield case("repetition_penalty_", "tile-edges", logits=normal(32770), input_ids=edges, penalty=4.0)


def _own_attention_cases() -> Iterator[Any]:
    """Each width of team and of slice, a group in two slices, and keys in splits of which some are empty."""
    attending = paged.attending
    yield attending("size-128", [37, 64], None, (4, 1), 128, 16)
    yield attending("size-256", [19], None, (2, 2), 256, 8)
    yield attending("size-72", [21, 3], None, (3, 1), 72, 5)
    yield attending("size-255", [9], None, (7, 1), 255, 4)
    yield attending("group-of-11", [33, 2], None, (22, 2), 16, 16)
    yield attending("splits", [700, 3, 0, 260], None, (2, 1), 32, 48)
    yield attending("splits-packed", [400, 2, 300], [2, 3, 1], (2, 1), 8, 16, spare_queries=1)
    yield attending("splits-window", [900, 20], [2, 1], (2, 1), 8, 7, window=(300, 0), softcap=2.0, scale=0.5)
    yield attending("window-of-one", [40], [3], (2, 1), 8, 16, window=(0, 0))
    yield attending("large-scores", [400], None, (2, 1), 16, 16, scale=30.0)
    yield attending("many-rows", [1, 2] * 70, [0] * 137 + [1, 1, 2], (1, 1), 8, 2)
    for dtype in cases.DTYPES:
        yield attending(f"{dtype}-pages-decode", [45, 18], None, (3, 1), 64, 16, pages_dtype=dtype)


def _has_kernel(case: Any) -> bool:
    if case.operator == "paged_attention":
        return len(case.arrays()["q"]) <= _MOST_QUERIES
    return hasattr(Operators, case.operator)


CASES = {
    case.name: case for case in (*cases.CASES, *_own_cases(), *_own_attention_cases()) if _has_kernel(case)
}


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
    gradients = backward(*incoming) if backward else {}

    faults = []
    for i, (y, target) in enumerate(zip(outputs, expected.outputs, strict=True)):
        faults += _mismatch(f"output {i}", arena.get(y), target)
    for name, target in expected.gradients.items():
        if backward and name not in _NO_GRADIENT:
            faults += _mismatch(f"the gradient of {name}", arena.get(gradients[name]), target)
    kept: list[tuple[Tensor, Any]] = list(zip(incoming, expected.incoming, strict=True))
    kept += [(x, expected.inputs[name]) for name, x in trial.inputs.items() if name != "logits"]
    if not all(np.array_equal(arena.get(x), before, equal_nan=True) for x, before in kept):
        faults.append("an input or an incoming gradient was changed")
    return faults + arena.stray_writes()


def _misaligned_gain(library: Library, memory: Memory, dtype: str) -> list[str]:
    """The only tensor that is not aligned is a norm's weight, as a slice of a flat parameter may be."""
    trial = _Trial(CASES["rope_qkv-model-norms"], library, memory, dtype)
    (_, k, _), _ = trial.run(
        k_norm=Arena(memory, misaligned=True).put(trial.expected.inputs["k_norm"], dtype)
    )
    return _mismatch("k", trial.arena.get(k), trial.expected.outputs[1])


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


def _between_zeros(arena: Arena, x: np.ndarray, dtype: str) -> Tensor:
    """With a row of zeros before and after it, where a guard band's NaN would look right."""
    padded = arena.put(np.pad(x, [(1, 1)] + [(0, 0)] * (x.ndim - 1)), dtype)
    return padded._replace(address=padded.address + x[0].size * ITEM_SIZES[dtype], shape=x.shape)


def _bad_positions(case: Any, library: Library, memory: Memory, dtype: str) -> list[str]:
    trial = _Trial(case, library, memory, dtype)
    positions, (rows, width) = trial.expected.inputs["position_ids"].copy(), trial.inputs["cos"].shape
    bad = [-1, rows, 2**32, -(2**63), 2**63 - 1]
    positions[0, : len(bad)] = bad
    tables = {x: _between_zeros(trial.arena, trial.expected.inputs[x], dtype) for x in ("cos", "sin")}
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


def _bad_paging(name: str, at: Any, spoilt: slice, library: Library, memory: Memory, dtype: str) -> list[str]:
    """A bad value in the index tensor `name` makes NaN of the `spoilt` tokens, and of no others."""
    trial = _Trial(paged.attending("", [300, 20], [1, 1], (2, 1), 8, 16), library, memory, dtype)
    given, (target,) = trial.expected.inputs, trial.expected.outputs
    target.exact[spoilt] = np.nan
    pages = {x: _between_zeros(trial.arena, np.nan_to_num(given[x]), dtype) for x in ("k_pages", "v_pages")}
    least_too_large = {
        "page_table": len(given["k_pages"]),
        "kv_lengths": given["page_table"].shape[1] * 16 + 1,
        "cu_seqlens_q": len(given["q"]) + 1,
    }
    faults = []
    for bad in (-1, least_too_large[name], 2**32, -(2**63), 2**63 - 1):
        indices = {x: given[x].astype(np.int64) for x in least_too_large}
        indices["page_table"] %= len(given["k_pages"])  # so that no other index is bad
        indices[name][at] = bad
        (out,), _ = trial.run(**pages, **{x: trial.arena.put(y, "int64") for x, y in indices.items()})
        faults += _mismatch(f"the output for {bad}", trial.arena.get(out), target)
    return faults + trial.arena.stray_writes()


def _repeatable_attention(library: Library, memory: Memory, dtype: str) -> list[str]:
    trial = _Trial(CASES["paged_attention-splits"], library, memory, dtype)
    results = {trial.arena.get(trial.run()[0][0]).tobytes() for _ in range(2)}
    return [] if len(results) == 1 else ["the output varies from run to run"]


def _repeatable(library: Library, memory: Memory, dtype: str) -> list[str]:
    trial = _Trial(CASES["rms_norm-many-rows"], library, memory, dtype)
    _, backward = trial.run()
    incoming = trial.arena.put(trial.expected.incoming[0], dtype)
    results = {trial.arena.get(backward(incoming)["weight"]).tobytes() for _ in range(2)}
    return [] if len(results) == 1 else ["the weight's gradient varies from run to run"]


def _checks() -> Iterator[tuple[str, Check]]:
    for name, case in CASES.items():
        yield name, partial(_against_reference, case, False)
        if case.label in ("model", "model-norms"):
            yield f"{name}-misaligned", partial(_against_reference, case, True)
        if case.operator == "rope_qkv" and "layout" not in case.options:
            yield f"{name}-into-cache", partial(_cache_write, case)
    for size, width in ((64, 32), (7, 6)):
        heads, positions = inputs.normal(2, 8, 2, size), inputs.ids(2, 8, below=11)
        case = spec.case("rope", "", q=heads, k=heads, **inputs.tables(11, width), position_ids=positions)
        yield f"rope-bad-positions-size-{size}", partial(_bad_positions, case)
    yield "rope_qkv-misaligned-gain", _misaligned_gain
    for bad in (70001, 2**32, 2**63 - 1):
        yield f"repetition_penalty_-bad-id-{bad}", partial(_bad_id, bad)
    yield "paged_attention-bad-page", partial(_bad_paging, "page_table", (0, 17), np.s_[:1])
    yield "paged_attention-bad-length", partial(_bad_paging, "kv_lengths", 0, np.s_[:1])
    for at in range(3):
        yield f"paged_attention-bad-offset-{at}", partial(_bad_paging, "cu_seqlens_q", at, np.s_[:])
    yield "paged_attention-repeatable", _repeatable_attention
    yield "rms_norm-repeatable", _repeatable


CHECKS = dict(_checks())
