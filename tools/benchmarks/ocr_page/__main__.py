"""Benchmarks a whole page through `paddleocr.PaddleOCRVL`, unpatched and with `pf.load`.

    python -m tools.benchmarks.ocr_page [--rounds N] [--only race|profile] [--quick]

The model has its real depth and widths, and random weights. The page has 20 crops of 144 to 300 image tokens,
and each gets 75 new tokens. Layout detection is not run: the boxes are fixed. The variants run in
alternation, each in a new process. Needs PaddleOCR, Linux and about 12 GiB of memory.
"""

from __future__ import annotations

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from tools.benchmarks.ocr_page import profile, reader
from tools.benchmarks.ocr_page.folder import write_model
from tools.benchmarks.processes import in_new_process
from tools.benchmarks.tables import at_least, at_most, print_machine, print_table, print_units

THREADS, STOCK_CROPS = 2, 3
STOCK = f"Unpatched, {STOCK_CROPS} crops scaled to {reader.CROPS}"
OURS = {"bfloat16 weights": {"weight_dtype": "bfloat16"}, "int8 arithmetic": {"compute_dtype": "int8"}}
INT8, INT8_SPEEDUP = "int8 arithmetic", 6  # the target, for a CPU with VNNI
PEAK_GIB, READY_SHARE, OUTSIDE_KERNELS = 2.5, 0.5, 5


def report_race(folder: str, rounds: int, new_tokens: int) -> None:
    contenders = {STOCK: (None, STOCK_CROPS)} | {
        name: (dtypes, reader.CROPS) for name, dtypes in OURS.items()
    }
    runs = defaultdict(list)
    for _ in range(rounds):
        for name, (dtypes, crops) in contenders.items():
            runs[name].append(in_new_process(reader.measure, folder, dtypes, THREADS, crops, new_tokens))
    ready, page, peak = (
        {name: median(run[key] for run in own) for name, own in runs.items()}
        for key in ("ready", "page", "peak")
    )
    rows = []
    for name in contenders:
        speedup = page[STOCK] / page[name]
        cells = [f"{x:.2f}" for x in (speedup, ready[name], peak[name])]
        if name == INT8:
            cells = [
                at_least(speedup, INT8_SPEEDUP),
                at_most(ready[name], round(READY_SHARE * ready[STOCK], 1)),
                at_most(peak[name], PEAK_GIB),
            ]
        rows.append([name, f"{page[name]:.1f}", *cells])
    print_table(["Contender", "A page, s", "Speed-up", "Ready, s", "Peak, GiB"], rows)


def report_profile(folder: str, new_tokens: int) -> None:
    rows = []
    for name, dtypes in OURS.items():
        seconds = in_new_process(profile.measure, folder, dtypes, THREADS, new_tokens)
        phases = [seconds[phase] for phase in profile.PHASES]
        outside = at_most(100 * (1 - seconds["kernels"] / seconds["all"]), OUTSIDE_KERNELS)
        rows.append([name, *(f"{x:.2f}" for x in (*phases, seconds["all"] - sum(phases))), outside])
    print_table(["Seconds", *profile.PHASES, "everything else", "Outside our kernels, %"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=1, choices=range(1, 10), metavar="N")
    parser.add_argument("--only", choices=("race", "profile"), help="one of the two parts")
    parser.add_argument("--quick", action="store_true", help="a tiny model, to prove that it runs")
    options = parser.parse_args()
    new_tokens = 30 if options.quick else reader.NEW_TOKENS
    print_machine()
    print_units()
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), options.quick)
        if options.only != "profile":
            report_race(folder, options.rounds, new_tokens)
        if options.only != "race":
            report_profile(folder, new_tokens)


if __name__ == "__main__":
    main()
