"""Times the command that converts one page, from process start to exit."""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import pypdfium2 as pdfium

from paddle_fusion.documents.doctags import plain_text
from paddle_fusion.documents.text_layer import f1
from paddle_fusion.models import SmolVLM
from paddle_fusion.native import loader
from tools.benchmarks.page import FLASH_ATTENTION, MODEL, PROMPT, document
from tools.benchmarks.page.sizes import decoder_bytes, tower_bytes
from tools.benchmarks.tables import at_least, at_most, print_table

OURS = "Ours, `--compute int8`"

# A child's peak starts at its parent's size, so a small process starts each command.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdin=subprocess.DEVNULL, check=True)
print(f"\\n{time.perf_counter() - start} {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss}", end="")
"""
_READY = f"""
import paddle, time
start = time.perf_counter()
from paddle_fusion.cli.generate.command import Engine, load
model = load({MODEL!r}, compute_dtype="int8")
Engine(model.spec, model.weights)
print(time.perf_counter() - start)
"""


class Run(NamedTuple):
    stdout: str
    stderr: str
    seconds: float
    peak_mib: float


class Reading(NamedTuple):
    seconds: float
    first_token: float  # seconds after the model is loaded
    rate: float  # tokens a second, after the first
    peak_mib: float
    text: str


def launch(options: argparse.Namespace, *command: object) -> Run:
    environment = os.environ | {"PADDLE_FUSION_NUM_THREADS": str(options.threads)}
    launcher = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    done = subprocess.run(launcher, capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    stdout, _, measured = done.stdout.rpartition("\n")
    seconds, kib = map(float, measured.split())
    return Run(stdout, done.stderr, seconds, kib / 1024)


def _number(pattern: str, text: str) -> float:
    return float(re.findall(pattern, text)[-1])


def _limit(options: argparse.Namespace) -> int:
    return 4 if options.quick else 2000


def ours(options: argparse.Namespace, page: Path, *flags: str) -> Reading:
    command = (sys.executable, "-m", "paddle_fusion", "generate", page, "--model", MODEL, "--prompt", PROMPT)
    run = launch(options, *command, "--json", "--max-new-tokens", _limit(options), *flags)
    answer = json.loads(run.stdout)
    rate = (answer["tokens"] - 1) / (answer["total_s"] - answer["first_token_s"])
    return Reading(run.seconds, answer["first_token_s"], rate, run.peak_mib, answer["text"])


def llama(options: argparse.Namespace, page: Path, flash_attention: str) -> Reading:
    files = ("-m", options.gguf, "--mmproj", options.projector, "--image", page)
    flags = ("-t", options.threads, "-fa", flash_attention, "-c", 4096, "-n", _limit(options), "--temp", 0)
    run = launch(options, options.llama / "llama-mtmd-cli", *files, "-p", PROMPT, *flags, "--perf", "-lv", 4)
    first_token = _number(r"prompt eval time = +(\S+) ms", run.stderr) / 1000
    rate = _number(r"(\S+) tokens per second", run.stderr)
    return Reading(run.seconds, first_token, rate, run.peak_mib, run.stdout)


def contenders(options: argparse.Namespace, page: Path, png: Path) -> Mapping[str, Callable[[], Reading]]:
    found = {OURS: partial(ours, options, page, "--compute", "int8")}
    if not options.quick:
        found["Ours, by default"] = partial(ours, options, page)
    for mode in FLASH_ATTENTION if options.llama else ():
        found[f"llama.cpp Q8_0, flash attention {mode}"] = partial(llama, options, png, mode)
    return found


def _typical(readings: list[Reading]) -> Reading:
    seconds, first_token, rate, peak_mib, texts = zip(*readings, strict=True)
    return Reading(median(seconds), median(first_token), median(rate), max(peak_mib), texts[0])


def report(options: argparse.Namespace) -> None:
    model = SmolVLM(MODEL, compute_dtype="int8")
    packed_mib = (decoder_bytes(model) + tower_bytes(model)) / 2**20
    with document.pdfs(options) as (pdf, *_), tempfile.TemporaryDirectory() as folder:
        image, text = document.first_page(pdf)
        image.save(png := Path(folder, "page.png"))  # llama.cpp reads no PDF
        (single := pdfium.PdfDocument.new()).import_pages(pdfium.PdfDocument(pdf), [0])
        single.save(pdf := Path(folder, "page.pdf"))
        readers = contenders(options, pdf, png)
        rounds = [{name: read() for name, read in readers.items()} for _ in range(options.rounds)]
    results = {name: _typical([readings[name] for readings in rounds]) for name in readers}
    print_table(
        ["One page", "Whole command, s", "First token, s", "Tokens/s", "Peak MiB", "Word F1"],
        [
            [name, *(f"{x:.1f}" for x in r[:3]), f"{r.peak_mib:.0f}", f"{f1(text, plain_text(r.text)):.3f}"]
            for name, r in results.items()
        ],
    )

    ready = median(float(launch(options, sys.executable, "-c", _READY).stdout) for _ in rounds)
    floor = launch(options, sys.executable, "-c", "import paddle").peak_mib + packed_mib
    own, peers = results[OURS], [r for name, r in results.items() if name.startswith("llama.cpp")]
    targets = [
        ["Seconds from importing Paddle to ready", at_most(ready, 2)],
        ["MiB above Paddle's import and the packed weights", at_most(own.peak_mib - floor, 250)],
    ]
    if peers:
        is_avx2 = loader.matrix_units()["int8"] == "avx2"
        targets += [
            [
                "llama.cpp's time ÷ ours",
                at_least(min(r.seconds for r in peers) / own.seconds, 1.8 if is_avx2 else 3.5),
            ],
            ["Our tokens/s ÷ llama.cpp's", at_least(own.rate / max(r.rate for r in peers), 1.5)],
        ]
    print_table(["In int8", "Measured"], targets)
