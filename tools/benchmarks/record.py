"""Runs a benchmark and writes its first table into docs/performance.md, with the command and the CPU.

    python -m tools.benchmarks.record SECTION [ARGUMENT ...]

A section lies between `<!-- SECTION: COMMAND -->` and `<!-- end -->`. COMMAND is a module of tools.benchmarks
with its arguments, after any VARIABLE=value. Further arguments, such as a peer's files, are added to it.
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/performance.md"
SECTION = re.compile(r"^<!-- (?P<name>[\w-]+): (?P<command>.*) -->\n(?P<figures>(?s:.*?))^<!-- end -->", re.M)
LOG_LINE = re.compile(r"^\x1b\[.*\n", re.M)  # PaddleFormers' own, in colour
MACHINE = re.compile(r"^(?P<cpu>.*), kernels (?P<kernels>\w+), paddle_fusion ", re.M)
TABLE = re.compile(r"(^\|.*\n)+", re.M)
BOUND = r" \([≥≤] [\d.]+(?:, MISSED)?\)"
TARGET = re.compile(rf"{BOUND}| \(target over [\w ]+: [\d.]+{BOUND}\)")


def measure(command: str, more: Sequence[str]) -> str:
    words = shlex.split(command)
    variables = dict(word.split("=", 1) for word in takewhile(lambda word: "=" in word, words))
    module, *arguments = words[len(variables) :]
    program = [sys.executable, "-m", f"tools.benchmarks.{module}", *arguments, *more]
    return subprocess.check_output(program, cwd=ROOT, env=os.environ | variables, text=True)


def with_figures(page: str, name: str, output: str) -> str:
    (section,) = (x for x in SECTION.finditer(page) if x["name"] == name)
    machine, table = MACHINE.search(output), TABLE.search(TARGET.sub("", LOG_LINE.sub("", output)))
    if not (machine and table):
        raise SystemExit(f"`{section['command']}` printed no CPU or no table")
    caption = f"*{machine['cpu']}, {machine['kernels']} kernels. Benchmark: `{section['command']}`*"
    return f"{page[: section.start('figures')]}\n{table[0]}\n{caption}\n\n{page[section.end('figures') :]}"


def main() -> None:
    commands = {x["name"]: x["command"] for x in SECTION.finditer(PAGE.read_text("utf-8"))}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("section", choices=commands)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    output = measure(commands[options.section], options.arguments)
    print(output)
    PAGE.write_text(with_figures(PAGE.read_text("utf-8"), options.section, output), "utf-8")


if __name__ == "__main__":
    main()
