"""Benchmarks `convert` against docling's VLM pipeline, with the same model, on each PDF's first page.

    python -m tools.benchmarks.documents [--pdf FILE ...] [--docling PYTHON] [--llama-server URL]
                                         [--transformers]

PYTHON is an interpreter that has `docling[vlm]`. URL is that of a running llama-server, started with
`--special`, granite-docling and the same number of threads. Each time covers a whole process, including
imports and model loading, but not the server's start-up. A baseline whose option is not given is skipped.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from tools.accuracy.scoring import word_f1
from tools.benchmarks.tables import at_least, print_machine, print_table, print_units

SAMPLE = Path(__file__).parents[2] / "examples/sample.pdf"
OURS = "`convert --compute int8`"


def race(commands: dict[str, list[object]], pdfs: list[Path], threads: int) -> list[list[str]]:
    """Each command gets an output folder and the files, and writes NAME.txt there for each."""
    variables = dict.fromkeys(("PADDLE_FUSION_NUM_THREADS", "OMP_NUM_THREADS"), str(threads))
    rates, scores = {}, {}
    for name, command in commands.items():
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            # `convert` exits with 1 if a page is incomplete. That page is still written, and scored.
            subprocess.run(
                [*map(str, (*command, folder, *pdfs))], env=os.environ | variables, check=name != OURS
            )
            rates[name] = 60 * len(pdfs) / (time.perf_counter() - start)
            texts = {(str(pdf), 1): Path(folder, f"{pdf.stem}.txt").read_text("utf-8") for pdf in pdfs}
        scores[name] = mean(word_f1(texts).values())
    leads = {name: "" if name == OURS else at_least(rates[OURS] / rate, 2) for name, rate in rates.items()}
    return [[name, f"{rates[name]:.2f}", f"{100 * scores[name]:.1f}", leads[name]] for name in commands]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pdf", type=Path, nargs="+", default=[SAMPLE], metavar="FILE")
    parser.add_argument("--docling", metavar="PYTHON")
    parser.add_argument("--llama-server", metavar="URL")
    parser.add_argument("--transformers", action="store_true", help="docling's own engine: minutes a page")
    parser.add_argument("--threads", type=int, default=2, metavar="N")
    options = parser.parse_args()
    ours = ["-m", "paddle_fusion", "convert", "--compute", "int8", "--to", "text", "--pages", 1, "--output"]
    commands: dict[str, list[object]] = {OURS: [sys.executable, *ours]}
    peer = [options.docling, Path(__file__).with_name("docling_pipeline.py")]
    if options.docling and options.llama_server:
        commands["docling on llama.cpp, Q8_0"] = [*peer, options.llama_server]
    if options.docling and options.transformers:
        commands["docling on Transformers"] = [*peer, "transformers"]
    print_machine()
    print_units()
    header = [f"{len(options.pdf)} page(s)", "Pages a minute", "Word F1, %", "Our speed ÷ its"]
    print_table(header, race(commands, options.pdf, options.threads))


if __name__ == "__main__":
    main()
