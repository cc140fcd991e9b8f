"""Runs each peer in a process of its own, because Paddle's oneDNN and OpenMP clash with theirs."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from multiprocessing.connection import Connection, Pipe
from typing import Any

from tools.benchmarks.matrix_units.race import Local, Settings

# Each peer's module here, and the packages that it needs.
PEERS = {
    "PyTorch": ("peer_pytorch", ["torch"]),
    "OpenVINO": ("peer_openvino", ["openvino", "nncf", "torch"]),
    "ONNX Runtime": ("peer_onnxruntime", ["onnxruntime", "onnx"]),
}


class Peer:
    def __init__(self, library: str, threads: int) -> None:
        self.library = library
        # Importing Paddle has set OpenMP's count to 1.
        environment = os.environ | dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(threads))
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-m", __name__, str(theirs.fileno()), PEERS[library][0], str(threads)]
            self._process = subprocess.Popen(
                command, env=environment, pass_fds=[theirs.fileno()], stdout=sys.stderr
            )

    def ask(self, *message: Any) -> Any:
        self._connection.send(message)
        try:
            return self._connection.recv()
        except EOFError:
            raise RuntimeError(f"{self.library}'s process has ended; its error is above") from None

    def build(self, work: str, *arguments: Any) -> dict[str, Remote]:
        """Calls the function `work` of the peer's module. Its contenders replace the earlier ones."""
        return {f"{self.library}, {mode}": Remote(self, mode) for mode in self.ask("build", work, *arguments)}

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


@dataclass(frozen=True)
class Remote:
    """A contender in a peer's process."""

    peer: Peer
    mode: str

    @property
    def library(self) -> str:
        return self.peer.library

    def result(self) -> Any:
        return self.peer.ask("result", self.mode)

    def seconds(self, burst: float) -> float:
        return float(self.peer.ask("seconds", self.mode, burst))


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
    with ExitStack() as stack:
        yield [stack.enter_context(closing(Peer(library, threads))) for library in libraries]


def serve(connection: Connection, module: str, threads: int) -> None:
    peer = import_module(f"{__package__}.{module}")
    contenders: dict[str, Local] = {}
    while True:
        request, name, *arguments = connection.recv()
        if request == "build":
            contenders = {mode: Local(run) for mode, run in getattr(peer, name)(threads, *arguments).items()}
            connection.send(list(contenders))
        else:
            connection.send(getattr(contenders[name], request)(*arguments))


if __name__ == "__main__":
    with suppress(EOFError):
        serve(Connection(int(sys.argv[1])), sys.argv[2], int(sys.argv[3]))
