"""Converts pages on a Ray cluster. Workers receive page images, so they need the model but no files."""

from __future__ import annotations

import os
import socket
from dataclasses import replace
from functools import cached_property, lru_cache
from urllib.parse import urlsplit

import ray

from paddle_fusion.documents.local import LocalReaders, OnDone, Settings
from paddle_fusion.documents.page import Page, Reading

_MAX_THREADS = 4  # of a worker. More would gain less than another worker does.
_RETRIES = 3  # of a page whose worker has died
_CONNECT_SECONDS = 10


@lru_cache(1)
def _worker(settings: Settings, job: str) -> LocalReaders:
    """A worker's process keeps its model from page to page."""
    return LocalReaders(settings, 1)


def _identity(settings: Settings, job: str) -> str:
    return _worker(settings, job).identity


def _read(settings: Settings, job: str, identity: str, page: Page) -> Reading:
    readers, found = _worker(settings, job), list[Reading]()
    if readers.identity != identity:
        raise ValueError(
            "the workers differ in their model's files, their version or their CPUs, and so would their "
            "answers; expected the same on all (PADDLE_FUSION_CPU_ISA=avx2 makes x86 CPUs alike)"
        )
    readers.submit(page, found.append)
    while not found:
        readers.advance()
    return found[0]


class ClusterReaders:
    def __init__(self, settings: Settings, address: str) -> None:
        if os.path.isdir(folder := os.path.expanduser(settings.model)):
            settings = replace(settings, model=os.path.abspath(folder))
        self._arguments = settings, os.urandom(8).hex()
        self._pending: dict[ray.ObjectRef[Reading], OnDone] = {}
        self._is_ours = not ray.is_initialized()
        if self._is_ours:
            _connect(address)
        cpus = [int(x["Resources"].get("CPU", 0)) for x in ray.nodes() if x["Alive"]]
        threads = min(_MAX_THREADS, *filter(None, cpus), max(*cpus, 1))
        self.capacity = 2 * max(1, sum(count // threads for count in cpus))  # a worker's next page is waiting
        variables = {name: os.environ[name] for name in ("PADDLE_FUSION_CPU_ISA",) if name in os.environ}
        options = {"runtime_env": {"env_vars": variables}} if variables else {}
        task = ray.remote(num_cpus=threads, max_retries=_RETRIES, **options)  # type: ignore[call-overload]
        self._identity, self._read = task(_identity), task(_read)

    @cached_property
    def identity(self) -> str:
        try:
            return ray.get(self._identity.remote(*self._arguments))
        except ray.exceptions.RayError as error:
            raise ValueError(f"a worker failed: {getattr(error, 'cause', error)}") from error

    def __len__(self) -> int:
        return len(self._pending)

    def submit(self, page: Page, on_done: OnDone) -> None:
        self._pending[self._read.remote(*self._arguments, self.identity, page)] = on_done

    def advance(self) -> None:
        (done,), _ = ray.wait(list(self._pending))
        try:
            reading = ray.get(done)
        except ray.exceptions.RayError as error:
            raise ValueError(f"a worker failed: {getattr(error, 'cause', error)}") from error
        self._pending.pop(done)(reading)

    def close(self) -> None:
        for task in self._pending:
            ray.cancel(task)
        if self._is_ours:
            ray.shutdown()


def _stay_on_loopback_if_needed(port: int) -> None:
    """Ray puts the machine's own address in loopback's place, where a private cluster does not listen."""
    try:
        socket.create_connection((ray.util.get_node_ip_address(), port), _CONNECT_SECONDS).close()
    except OSError:
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False


def _connect(address: str) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        if address != "auto":  # Ray would go on trying for minutes
            parts = urlsplit(address if "//" in address else f"//{address}")
            if parts.port is None:
                raise ValueError("expected HOST:PORT, ray://HOST:PORT or auto")
            socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
            if parts.hostname in ("127.0.0.1", "localhost"):
                _stay_on_loopback_if_needed(parts.port)
        ray.init(address, log_to_driver=False, configure_logging=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot reach the Ray cluster at {address}: {error}") from error
