"""Finds a binding that is safe in this process, and rebuilds it once if the installed one is not.

A binding built for another Paddle loads, then kills the process on its first call.
"""

from __future__ import annotations

import atexit
import fcntl
import hashlib
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from paddle_fusion.native import toolchain

INSTALLED = Path(__file__).parent
KERNELS = INSTALLED / toolchain.KERNELS


def _sources() -> Path:
    shipped = INSTALLED / "custom_ops"
    return shipped if shipped.is_dir() else INSTALLED.parents[1] / "custom_ops"  # a wheel, or a checkout


def _is_safe(folder: Path) -> bool:
    return toolchain.read_record(folder) == toolchain.binding_record(folder, KERNELS)


def _cache_folder() -> Path:
    """One folder per Paddle and release; a temporary one if the user's cache cannot be written."""
    files = [KERNELS, *sorted(path for path in _sources().rglob("*") if path.is_file())]
    release = hashlib.sha256("".join(map(toolchain.digest, files)).encode()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = cache / "paddle_fusion" / f"{toolchain.paddle_identity()}-{release}"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not (os.access(folder, os.W_OK) or _is_safe(folder)):
        folder = Path(tempfile.mkdtemp(prefix="paddle_fusion-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def safe_binding() -> Path:
    if _is_safe(INSTALLED):
        return INSTALLED / toolchain.BINDING
    folder = _cache_folder()
    if not _is_safe(folder):
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_safe(folder):  # another process may have built it meanwhile
                _rebuild(folder)
    return folder / toolchain.BINDING


def _rebuild(folder: Path) -> None:
    need = f"the binding must be rebuilt for Paddle {toolchain.paddle_identity()}"
    compiler = toolchain.default_compiler()[0]
    if shutil.which(compiler) is None:
        raise toolchain.BuildError(f"{need}, and the compiler {compiler!r} was not found")
    print(f"paddle_fusion: {need}; building it once, in {folder}", file=sys.stderr)
    toolchain.build_binding(_sources(), KERNELS, folder / toolchain.BINDING)
    toolchain.write_record(folder, toolchain.binding_record(folder, KERNELS))
