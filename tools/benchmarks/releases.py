"""This checkout beside another built one, such as the last release, on the same workloads.

    python -m tools.benchmarks.releases OTHER_CHECKOUT [--only TEXT ...] [--rounds N] [--quick]

Each checkout has one process. They take turns at each workload, so that drift in the machine's speed falls
on both. The ratio is this checkout's median time over the other's.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from multiprocessing.connection import Pipe
from pathlib import Path
from statistics import median
from typing import Any

from tools.benchmarks.tables import print_machine, print_table

ROOT = Path(__file__).resolve().parents[2]
WORKER = Path(__file__).with_name("release_worker.py").resolve()
THREADS = (1, 2)
BURST = 0.03  # seconds of calls in one turn
NOISE = 1.05  # a ratio above this counts as slower
TARGETS = {"rms_norm, one token": 1.1}


class Worker:
    """A process that imports paddle_fusion from one checkout.

    It is stopped between turns, since its idle threads would otherwise spin on the other's cores.
    """

    def __init__(self, checkout: Path, shrink: int) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            # run_path keeps the script's folder, whose names could shadow modules, off the path.
            start = f"import runpy; runpy.run_path({str(WORKER)!r}, run_name='__main__')"
            self._process = subprocess.Popen(
                [sys.executable, "-c", start, str(theirs.fileno()), str(shrink)],
                cwd=checkout,
                env=os.environ | {"PYTHONPATH": str(checkout), "PYTHONDONTWRITEBYTECODE": "1"},
                pass_fds=[theirs.fileno()],
            )
        package, self.workloads = self._connection.recv()
        if not Path(package).resolve().is_relative_to(checkout):
            self.close()
            sys.exit(f"error: the process for {checkout} imported {package}")

    def warm_up(self, workload: str, threads: int) -> str:
        """Returns the backends that serve the workload."""
        return str(self._ask(workload, threads, None))

    def time(self, workload: str, threads: int, burst: float) -> float:
        return float(self._ask(workload, threads, burst))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def _ask(self, *request: Any) -> Any:
        self._process.send_signal(signal.SIGCONT)
        self._connection.send(request)
        answer = self._connection.recv()
        self._process.send_signal(signal.SIGSTOP)
        return answer


def rows(ours: Worker, other: Worker, names: Sequence[str], rounds: int, burst: float) -> Iterator[list[str]]:
    for name in names:
        for threads in THREADS:
            backends = [worker.warm_up(name, threads) for worker in (ours, other)]
            samples: dict[Worker, list[float]] = {ours: [], other: []}
            for number in range(rounds):
                for worker in (other, ours) if number % 2 else (ours, other):
                    samples[worker].append(worker.time(name, threads, burst))
            medians = median(samples[ours]), median(samples[other])
            ratio, limit = medians[0] / medians[1], TARGETS.get(name, NOISE)
            notes = [f"SLOWER (> {limit:g})"] if ratio > limit else []
            if backends != ["cpu", "cpu"]:
                notes.append(f"served by {backends[0]}, the other by {backends[1]}")
            yield [
                name,
                str(threads),
                *(f"{1e6 * x:,.1f}" for x in medians),
                f"{ratio:.2f}",
                "; ".join(notes),
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path, metavar="OTHER_CHECKOUT")
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="workloads whose name has any"
    )
    parser.add_argument("--rounds", type=int, default=8, metavar="N", help="turns for each (default: 8)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to prove that it runs")
    options = parser.parse_args()
    checkout = options.other.resolve()
    if not (checkout / "paddle_fusion" / "__init__.py").is_file():
        parser.error(f"{checkout} is not a checkout of paddle_fusion")
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}; expected at least 1")
    shrink, rounds, burst = (32, 2, 0.002) if options.quick else (1, options.rounds, BURST)

    with closing(Worker(ROOT, shrink)) as ours, closing(Worker(checkout, shrink)) as other:
        names = [
            name for name in ours.workloads if any(text.lower() in name.lower() for text in options.only)
        ]
        if not names:
            parser.error(f"--only matches none of: {'; '.join(ours.workloads)}")
        print_machine()
        print(f"Medians of {rounds} turn(s){', at tiny sizes' * options.quick}. The other is {checkout}.")
        header = ["Workload", "Threads", "This, µs", "Other, µs", "Ratio", "Note"]
        print_table(header, rows(ours, other, names, rounds, burst))


if __name__ == "__main__":
    main()
