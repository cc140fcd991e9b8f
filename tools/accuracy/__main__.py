"""Measures the accuracy lost to bfloat16 and int8 arithmetic, on real weights.

    python -m tools.accuracy [--pdfs FOLDER] [--only pages perplexity] [--compute float32 bfloat16 int8]

It needs Linux and the extras `documents`, `examples` and `bench`. float32, the baseline, is always included.
"""

from __future__ import annotations

import argparse
import logging
from pathlib import Path
from statistics import mean

import paddle_fusion as pf
from paddle_fusion.native import loader
from tools.accuracy import models
from tools.accuracy.scoring import word_f1
from tools.benchmarks.tables import at_least, at_most, print_machine, print_table, print_units

PARTS, MODES = ("pages", "perplexity"), ("float32", "bfloat16", "int8")


def print_pages(folder: Path, modes: list[str]) -> None:
    scores = {mode: word_f1(models.read(folder, mode)) for mode in modes}
    columns = [list(x.values()) for x in scores.values()]
    rows = [[page, *(f"{100 * x[page]:.1f}" for x in scores.values())] for page in scores["float32"]]
    rows += [["Mean", *(at_least(100 * mean(x), 96) for x in columns)]]
    rows += [["Least", *(at_least(100 * min(x), 92) for x in columns)]]
    rows += [["Points under float32", *(at_most(100 * (mean(columns[0]) - mean(x)), 0.5) for x in columns)]]
    print("\ngranite-docling's word F1 against the text layer, headers and footers included, %")
    print_table(["Page", *modes], rows)


def print_perplexity(modes: list[str]) -> None:
    results = {mode: models.perplexity(mode) for mode in modes}
    baseline = results.pop("float32")
    rows = [
        [mode, f"{value:.3f}", at_most(100 * (value / baseline - 1), models.PERPLEXITY_PERCENT[mode])]
        for mode, value in results.items()
    ]
    print("\nSmolVLM-256M on Newton's Opticks")
    print_table(["Arithmetic", "Perplexity", "Rise, %"], [["float32", f"{baseline:.3f}", ""], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    add("--compute", nargs="+", choices=MODES, default=MODES)
    add("--isa", metavar="NAME", help="cap the instruction set")
    add("--pdfs", type=Path, default=Path("examples"), metavar="FOLDER", help="default: %(default)s")
    options = parser.parse_args()
    logging.disable(logging.INFO)  # Paddle turns on every library's log
    if options.isa:
        loader.set_isa(options.isa)
    pf.set_num_threads(pf.get_num_threads())  # for Paddle's own matmul too

    print_machine()
    print_units()
    modes = [mode for mode in MODES if mode in ("float32", *options.compute)]
    if "pages" in options.only:
        print_pages(options.pdfs, modes)
    if "perplexity" in options.only:
        print_perplexity(modes)


if __name__ == "__main__":
    main()
