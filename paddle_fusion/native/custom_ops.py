"""Registers the custom ops, which static graphs, exported programs and CUDA need. Eager CPU calls do not.

Ops built for another Paddle would load, then crash the process on their first call. So they are rebuilt,
once, if there is a compiler. That happens on import, because Paddle has no hook for when a saved program is
loaded. The CUDA kernels are built into the same cache, but only when the `cuda` backend is first needed.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from paddle.base import core
from platformdirs import user_cache_path

from paddle_fusion.native import build, loader, locations, system

_COMPILE_FAILURE = "failure.txt"


class _Library(NamedTuple):
    """Something that is built for one Paddle, into a cache folder of its own."""

    name: str
    folder_suffix: str
    tools: str
    compile: Callable[[Path, Path, Path, Callable[[], None]], None]


_OPS = _Library("custom ops", "", "a C++ compiler and CMake", build.build_custom_ops)
_CUDA = _Library("CUDA kernels", "-gpu", "nvcc, a C++ compiler and CMake", build.build_cuda_kernels)

_failure: str | None = "they have not been registered"
_ops: ctypes.CDLL | None = None


def register() -> None:
    """Says nothing if the ops cannot be had: `failure` gives the reason to whoever needs them."""
    global _failure, _ops
    if loader.folder is None:
        _failure = loader.failure()
        return
    if not system.HAS_CUSTOM_OPS:
        _failure = "there are no custom ops for Windows"
        return
    try:
        library = safe_folder(loader.folder) / build.CUSTOM_OPS
        ops = system.load_library(library)
        core.load_op_meta_info_and_register_op(str(library))
    except (build.BuildError, OSError) as error:
        _failure = f"the custom ops for Paddle {build.paddle_identity()} are missing: {error}"
        return
    _failure, _ops = None, ops


def failure() -> str | None:
    """Why the custom ops are not there; None if they are."""
    return _failure


@cache
def cuda_failure() -> str | None:
    """Why they launch no CUDA kernels; None if they do. The first call builds, loads and tries the kernels.

    The trial's verdict is not kept on disk, since machines that share a cache need not share a driver.
    """
    if _ops is None or loader.folder is None:
        return _failure
    if "-cuda-" not in build.paddle_identity():
        return "this Paddle was built without CUDA"
    try:
        kernels = system.load_library(_cached(_CUDA, loader.folder) / build.CUDA_KERNELS)
    except (build.BuildError, OSError) as error:
        return f"the CUDA kernels are missing: {error}"
    kernels.pf_cuda_trial.restype = ctypes.c_char_p
    if refusal := kernels.pf_cuda_trial():
        return f"a trial kernel did not run: {refusal.decode()}"
    _ops.pf_set_gpu_runner(kernels.pf_run_on_gpu)
    return None


def safe_folder(kernels_folder: Path) -> Path:
    """A folder of custom ops for this Paddle and these kernels: the installed one, or one in the cache."""
    return kernels_folder if _is_safe(kernels_folder, kernels_folder) else _cached(_OPS, kernels_folder)


def _cached(library: _Library, kernels_folder: Path) -> Path:
    folder = _cache_folder(library, kernels_folder)
    if not _is_safe(folder, kernels_folder):
        with FileLock(folder / "lock"):
            if not _is_safe(folder, kernels_folder):  # another process may have built it meanwhile
                _build(library, folder, kernels_folder)
    return folder


def _is_safe(folder: Path, kernels_folder: Path) -> bool:
    record = build.read_record(folder / build.CUSTOM_OPS_RECORD)
    return bool(record) and build.custom_ops_record(folder, kernels_folder).items() <= record.items()


def _cache_folder(library: _Library, kernels_folder: Path) -> Path:
    """One folder per Paddle and release; a temporary one if the user's cache cannot be written."""
    record = build.read_record(kernels_folder / build.KERNELS_RECORD)
    release = f"{record['sources'][:8]}-{record['libraries'][:8]}"
    folder = user_cache_path("paddle_fusion") / f"{build.paddle_identity()}-{release}{library.folder_suffix}"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not (os.access(folder, os.W_OK) or _is_safe(folder, kernels_folder)):
        folder = Path(tempfile.mkdtemp(prefix="paddle_fusion-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _build(library: _Library, folder: Path, kernels_folder: Path) -> None:
    """A missing compiler is looked for again by each process. A failed compile is too slow for that."""
    if locations.is_stale(kernels_folder):
        raise build.BuildError("the sources have changed since the kernels were built")

    def announce() -> None:
        need = f"building the {library.name} for Paddle {build.paddle_identity()}, once, in {folder}"
        print(f"paddle_fusion: {need}", file=sys.stderr)

    failed = folder / _COMPILE_FAILURE
    if not failed.exists():
        try:
            return library.compile(locations.SOURCES, kernels_folder, folder, announce)
        except build.MissingTool as error:
            raise build.BuildError(f"building them takes {library.tools} ({error})") from None
        except build.BuildError as error:
            failed.write_text(str(error), encoding="utf-8")
    raise build.BuildError(
        f"their build failed ({failed.read_text(encoding='utf-8')}); delete {failed} to try again"
    )
