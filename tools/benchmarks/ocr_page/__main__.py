"""A whole page through `paddleocr.PaddleOCRVL`: stock, a checkout such as the last release, and this one.

    python -m tools.benchmarks.ocr_page [OTHER_CHECKOUT] [--rounds N] [--only race|profile] [--quick]

The model has its real depth and widths, and random weights. The page has 20 crops of 144 to 300 image tokens,
and each gets 75 new tokens. The layout model is not run: it is given the boxes. The contenders take turns,
each in a new process. Needs PaddleOCR, Linux and about 12 GiB of memory.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from tools.benchmarks.memory import in_new_process
from tools.benchmarks.ocr_page import profile, reader
from tools.benchmarks.ocr_page.folder import write_model
from tools.benchmarks.tables import at_least, at_most, print_machine, print_table, print_units

ROOT = Path(__file__).resolve().parents[3]
THREADS, STOCK_CROPS = 2, 3
STOCK, OTHER = f"Stock, {STOCK_CROPS} crops scaled to {reader.CROPS}", "Other checkout, bfloat16 weights"
OURS = {"bfloat16 weights": {"weight_dtype": "bfloat16"}, "int8 arithmetic": {"compute_dtype": "int8"}}
WIDE, INT8 = OURS
SPEED_TARGETS = {(WIDE, OTHER): 1.5, (INT8, OTHER): 3, (INT8, STOCK): 6}  # int8's are for a CPU with VNNI
PEAK_GIB, READY_SHARE, OUTSIDE_KERNELS = 2.5, 0.5, 5


def run_reader(checkout: Path, *arguments: Any) -> dict[str, Any]:
    # run_path keeps the script's folder, whose names could shadow modules, off the path.
    start = f"import runpy; runpy.run_path({reader.__file__!r}, run_name='__main__')"
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    command = [sys.executable, "-c", start, json.dumps(arguments)]
    output = subprocess.run(command, cwd=checkout, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return dict(json.loads(output.splitlines()[-1]))


def report_race(folder: str, other: Path | None, rounds: int, new_tokens: int) -> None:
    contenders: dict[str, Any] = {STOCK: (ROOT, "stock", {}, STOCK_CROPS)}
    if other:
        contenders[OTHER] = (other.resolve(), "patch", OURS[WIDE], reader.CROPS)
    contenders |= {name: (ROOT, "load", dtypes, reader.CROPS) for name, dtypes in OURS.items()}
    runs = defaultdict(list)
    for _ in range(rounds):
        for name, (checkout, how, dtypes, crops) in contenders.items():
            runs[name].append(run_reader(checkout, folder, how, dtypes, THREADS, crops, new_tokens))
    ready, page, peak = (
        {name: median(run[key] for run in own) for name, own in runs.items()}
        for key in ("ready", "page", "peak")
    )

    def speed(name: str, peer: str) -> str:
        ratio, target = page.get(peer, 0) / page[name], SPEED_TARGETS.get((name, peer))
        return "" if not ratio else at_least(ratio, target) if target else f"{ratio:.2f}"

    rows = []
    for name in contenders:
        limits = [at_most(ready[name], round(READY_SHARE * ready[STOCK], 1)), at_most(peak[name], PEAK_GIB)]
        loading = limits if name == INT8 else [f"{ready[name]:.2f}", f"{peak[name]:.2f}"]
        rows.append([name, f"{page[name]:.1f}", speed(name, STOCK), speed(name, OTHER), *loading])
    print_table(
        ["Contender", "A page, s", "Times stock's speed", "Times the other's", "Ready, s", "Peak, GiB"], rows
    )


def report_profile(folder: str, new_tokens: int) -> None:
    measured = {
        name: in_new_process(profile.measure, folder, dtypes, THREADS, new_tokens, name == INT8)
        for name, dtypes in OURS.items()
    }
    rows = []
    for name, (seconds, _) in measured.items():
        phases = [seconds[phase] for phase in profile.PHASES]
        outside = at_most(100 * (1 - seconds["kernels"] / seconds["all"]), OUTSIDE_KERNELS)
        rows.append([name, *(f"{x:.2f}" for x in (*phases, seconds["all"] - sum(phases))), outside])
    print_table(["Seconds", *profile.PHASES, "everything else", "Outside our kernels, %"], rows)

    regions, seconds = measured[INT8][1]
    rows, cores = [], profile.CORES
    for phase in profile.PHASES:
        parallel = {tasks: spent for tasks, spent in regions[phase].items() if tasks > 1}
        coarse = {tasks: spent for tasks, spent in parallel.items() if tasks < cores}
        fine, total = sum(parallel.values()) - sum(coarse.values()), seconds[phase]
        shares = [100 * x / total for x in (fine, sum(coarse.values()), total - sum(parallel.values()))]
        rows.append([phase, str(max(parallel, key=parallel.__getitem__)), *(f"{x:.1f}" for x in shares)])
    print(f"\n{INT8}, cut for {cores} cores and timed on one.")
    header = ["Phase", "Commonest task count", f"≥ {cores} tasks, %", "Fewer, %", "Serial, %"]
    print_table(header, rows)
    parallel_seconds = sum(x for own in regions.values() for tasks, x in own.items() if tasks > 1)
    print(f"\nThe serial share of the whole page is {100 * (1 - parallel_seconds / seconds['all']):.1f}%.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path, nargs="?", help="a built checkout")
    parser.add_argument("--rounds", type=int, default=1, choices=range(1, 10), metavar="N")
    parser.add_argument("--only", choices=("race", "profile"), help="one of the two parts")
    parser.add_argument("--quick", action="store_true", help="a tiny model, to prove that it runs")
    options = parser.parse_args()
    new_tokens = 30 if options.quick else reader.NEW_TOKENS
    print_machine()
    print_units()
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(write_model, Path(folder), options.quick)
        if options.only != "profile":
            report_race(folder, options.other, options.rounds, new_tokens)
        if options.only != "race":
            report_profile(folder, new_tokens)


if __name__ == "__main__":
    main()
