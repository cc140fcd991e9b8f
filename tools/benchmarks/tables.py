"""Formats and prints the benchmarks' result tables."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import paddle

import paddle_fusion as pf
from paddle_fusion.native import loader

CORES = {("25", "1"): "Zen 3", ("26", "2"): "Zen 5", ("6", "207"): "Emerald Rapids"}  # by family and model


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Markdown, a row at a time as each is measured."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def print_machine() -> None:
    # A virtual machine may hide the model's name, but not its number.
    pattern = r"cpu family\s*: (\d+)\nmodel\s*: (\d+)\nmodel name\s*: (.*)"
    processors = re.findall(pattern, Path("/proc/cpuinfo").read_text())
    print(
        *(
            f"{name} ({CORES.get((family, model), f'family {family}, model {model}')})"
            for family, model, name in processors[:1]
        ),
        f"kernels {loader.isa()}",
        f"paddle_fusion {pf.__version__}",
        f"Paddle {paddle.__version__}",
        sep=", ",
    )


def print_units() -> None:
    print(*(f"{dtype} unit: {unit or 'none'}" for dtype, unit in loader.matrix_units().items()), sep=", ")


def milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:.0f}"


def at_least(value: float, target: float) -> str:
    return f"{value:.2f} (≥ {target:g}{'' if value >= target else ', MISSED'})"


def at_most(value: float, target: float) -> str:
    return f"{value:.2f} (≤ {target:g}{'' if value <= target else ', MISSED'})"
