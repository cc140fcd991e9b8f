"""What narrow arithmetic costs in accuracy, on real weights.

    python -m tools.accuracy [--only pages perplexity] [--compute float32 bfloat16 int8]

It needs Linux and the extras `examples` and `bench`. float32, the baseline, is always included.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import logging
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

import paddle_fusion as pf
from paddle_fusion.native import loader
from tools.accuracy import models, pages
from tools.accuracy.scoring import error_rate
from tools.benchmarks.tables import at_most, print_machine, print_table, print_units

PARTS, MODES = ("pages", "perplexity"), ("float32", "bfloat16", "int8")


def remembered(inputs: bytes, measure: Callable[[], Any]) -> Any:
    """What `measure` gave for these inputs the first time."""
    path = user_cache_path("paddle_fusion") / "accuracy" / f"{hashlib.sha256(inputs).hexdigest()[:16]}.json"
    if path.exists():
        print(f"Reusing float32's result in {path}", file=sys.stderr)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def in_each_mode(measure: Callable[[str], Any], inputs: bytes, options: argparse.Namespace) -> dict[str, Any]:
    baseline = partial(measure, "float32")
    results = {"float32": remembered(inputs, baseline) if options.reuse_float32 else baseline()}
    return results | {mode: measure(mode) for mode in MODES[1:] if mode in options.compute}


def read(sheets: list[pages.Page], mode: str) -> list[str]:
    print(f"Reading {len(sheets)} page(s) in {mode}", file=sys.stderr)
    return models.read(sheets, mode)


def save(folder: Path, sheets: list[pages.Page], readings: dict[str, list[str]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for index, page in enumerate(sheets):
        page.image.save(folder / f"{page.name}.png")
        (folder / f"{page.name}.txt").write_text(page.text, "utf-8")
        for mode, texts in readings.items():
            (folder / f"{page.name}.{mode}.txt").write_text(texts[index], "utf-8")


def page_rows(sheets: list[pages.Page], readings: dict[str, list[str]]) -> Iterator[list[str]]:
    for index, page in enumerate(sheets):
        rates = [error_rate([page.text], [texts[index]]) for texts in readings.values()]
        yield [page.name, str(len(page.text)), *(f"{rate:.2f}" for rate in rates)]
    known = [page.text for page in sheets]
    totals = [error_rate(known, texts) for texts in readings.values()]
    yield ["All", str(sum(map(len, known))), *(f"{rate:.2f}" for rate in totals)]
    rises = [at_most(rate - totals[0], models.ERROR_RATE_POINTS) for rate in totals[1:]]
    yield ["Points above float32", "", "", *rises]


def print_pages(options: argparse.Namespace) -> None:
    sheets = [pages.render(name) for name in list(pages.LAYOUTS)[: options.pages]]
    settings = f"{models.READER} {models.QUESTION} {models.MAX_NEW_TOKENS}".encode()
    inputs = b"".join([settings, *(page.image.tobytes() for page in sheets)])
    readings = in_each_mode(partial(read, sheets), inputs, options)
    print("\ngranite-docling's character error rate, %")
    print_table(["Page", "Characters", *readings], page_rows(sheets, readings))
    if options.save:
        save(options.save, sheets, readings)


def print_perplexity(options: argparse.Namespace) -> None:
    results = in_each_mode(models.perplexity, pages.TEXT.read_bytes(), options)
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
    add("--pages", type=int, choices=range(1, len(pages.LAYOUTS) + 1), metavar="N", help="only the first N")
    add("--reuse-float32", action="store_true", help="keep float32's results in the user's cache")
    add("--save", type=Path, metavar="FOLDER", help="write the pages, their texts and the readings there")
    options = parser.parse_args()
    logging.disable(logging.INFO)  # Paddle turns on every library's log
    if options.isa:
        loader.set_isa(options.isa)
    pf.set_num_threads(pf.get_num_threads())  # for Paddle's own matmul too

    print_machine()
    print_units()
    if "pages" in options.only:
        print_pages(options)
    if "perplexity" in options.only:
        print_perplexity(options)


if __name__ == "__main__":
    main()
