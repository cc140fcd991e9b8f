"""Builds one operator's table: our three compute dtypes and PyTorch, for each case and thread count."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import paddle_fusion as pf
from paddle_fusion.native import loader
from tools.benchmarks.matrix_units import peers
from tools.benchmarks.matrix_units.race import Contender, Local, Settings, race
from tools.benchmarks.tables import at_least, milliseconds, print_table

COMPUTE_DTYPES = {"float32": None, "bfloat16": "bfloat16", "int8": "int8"}


def speedup(value: float, target: float | None) -> str:
    return f"{value:.2f}" if target is None else at_least(value, target)


def compare(
    settings: Settings,
    work: str,
    ours: Callable[..., Callable[[], object]],
    cases: Mapping[str, tuple[Any, ...]],
    targets: Mapping[str, float | None],
) -> None:
    """Races `ours(compute_dtype, *case)` and the function `work` of PyTorch's module."""
    libraries, rows = peers.available(settings, "PyTorch"), []
    is_avx2 = loader.matrix_units()["int8"] == "avx2"
    for threads in settings.threads:
        pf.set_num_threads(threads)
        with peers.started(libraries, threads) as others:
            for label, case in cases.items():
                contenders: dict[str, Contender] = {
                    mode: Local(ours(dtype, *case)) for mode, dtype in COMPUTE_DTYPES.items()
                }
                for peer in others:
                    contenders.update(peer.build(work, *case))
                seconds = race(contenders, settings.rounds(5))
                row = {"Case": label, "Threads": str(threads)}
                row |= {name: milliseconds(value) for name, value in seconds.items()}
                if wide := [value for name, value in seconds.items() if ", float32" in name]:
                    row["Quickest float32 peer / ours"] = at_least(min(wide) / seconds["float32"], 0.97)
                if rounded := [value for name, value in seconds.items() if ", int8" in name]:
                    row["Quickest int8 peer / ours"] = speedup(
                        min(rounded) / seconds["int8"], 1.1 if is_avx2 else None
                    )
                for mode, target in targets.items():
                    row[f"float32 / {mode}"] = speedup(seconds["float32"] / seconds[mode], target)
                rows.append(row)
    print_table(list(rows[0]), [list(row.values()) for row in rows])
