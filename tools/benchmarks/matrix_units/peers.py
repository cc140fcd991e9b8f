"""Runs each baseline library in its own process, because Paddle's oneDNN and OpenMP clash with theirs."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from tools.benchmarks.matrix_units.race import Local, Settings
from tools.benchmarks.processes import new_process

# Each peer's module here, and the packages that it needs.
PEERS = {
    "PyTorch": ("peer_pytorch", ["torch"]),
    "OpenVINO": ("peer_openvino", ["openvino", "nncf", "torch"]),
    "ONNX Runtime": ("peer_onnxruntime", ["onnxruntime", "onnx"]),
}


_contenders: dict[str, Local] = {}  # in a peer's process


def _build(module: str, work: str, *arguments: Any) -> list[str]:
    _contenders.clear()
    runs = getattr(import_module(f"{__package__}.{module}"), work)(*arguments)
    _contenders.update({mode: Local(run) for mode, run in runs.items()})
    return list(_contenders)


def _call(mode: str, method: str, *arguments: Any) -> Any:
    return getattr(_contenders[mode], method)(*arguments)


@dataclass(frozen=True)
class Peer:
    library: str
    threads: int
    process: Executor

    def build(self, work: str, *arguments: Any) -> dict[str, Remote]:
        """Calls the function `work` of the peer's module. Its contenders replace the earlier ones."""
        modes = self.process.submit(_build, PEERS[self.library][0], work, self.threads, *arguments).result()
        return {f"{self.library}, {mode}": Remote(self, mode) for mode in modes}


@dataclass(frozen=True)
class Remote:
    """A contender in a peer's process."""

    peer: Peer
    mode: str

    @property
    def library(self) -> str:
        return self.peer.library

    def result(self) -> Any:
        return self.peer.process.submit(_call, self.mode, "result").result()

    def seconds(self, burst: float) -> float:
        return float(self.peer.process.submit(_call, self.mode, "seconds", burst).result())


def available(settings: Settings, *libraries: str) -> list[str]:
    """Those that can take part. Prints their versions, and what the others lack."""
    found = []
    for library in libraries if settings.peers else ():
        packages = PEERS[library][1]
        if missing := [package for package in packages if not find_spec(package)]:
            print(f"{library} is left out: it needs {', '.join(missing)}.")
        else:
            print(f"{library} {version(packages[0])}.")
            found.append(library)
    return found


@contextmanager
def started(libraries: list[str], threads: int) -> Iterator[list[Peer]]:
    # Importing Paddle has set OpenMP's count to 1.
    variables = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(threads))
    with ExitStack() as stack:
        yield [Peer(library, threads, stack.enter_context(new_process(**variables))) for library in libraries]
