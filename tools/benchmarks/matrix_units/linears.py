"""Benchmarks linear layers at the shapes of PaddleOCR-VL's and SigLIP's vision towers."""

from __future__ import annotations

from collections.abc import Callable

import paddle

import paddle_fusion as pf
from paddle_fusion.native import loader
from tools.benchmarks.matrix_units.comparison import compare
from tools.benchmarks.matrix_units.race import Settings

SHAPES = [
    *((576, *weight) for weight in ((1152, 3456), (1152, 1152), (1152, 4304), (4304, 1152))),
    *((1024, *weight) for weight in ((768, 2304), (768, 768), (768, 3072), (3072, 768))),
]
# By a word in the unit's name; the first that matches. Arm's units have no target.
TARGETS = {"bfloat16": {"amx": 4, "avx512": 1.7}, "int8": {"amx": 4, "vnni": 2.6, "avx": 2}}


def target(mode: str) -> float | None:
    unit = (loader.matrix_units()[mode] or "").lower()
    return next((value for word, value in TARGETS[mode].items() if word in unit), None)


def linear(compute_dtype: str | None, rows: int, depth: int, width: int) -> Callable[[], object]:
    x, weight, bias = paddle.randn([rows, depth]), paddle.randn([depth, width]), paddle.randn([width])
    weight_dtype = compute_dtype or "float32"
    layer = pf.nn.FusedLinear(weight, bias, weight_dtype=weight_dtype, compute_dtype=compute_dtype)
    return lambda: layer(x)


def report(settings: Settings) -> None:
    print("\nLinears, rows x inputs x outputs, in ms. All take and give float32, and round or quantise")
    print("as they run, except PyTorch's bfloat16, which takes and gives bfloat16.")
    shapes = [tuple(map(settings.size, shape)) for shape in SHAPES]
    cases = {" x ".join(map(str, shape)): shape for shape in shapes}
    compare(settings, "linear", linear, cases, {mode: target(mode) for mode in TARGETS})
