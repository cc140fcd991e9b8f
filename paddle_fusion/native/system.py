"""OS-specific code for Linux, macOS and Windows. The C++ counterpart is cpu/runtime/system.cc."""

from __future__ import annotations

import ctypes
import os
import sys
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

# The libraries' platform: this one, or in a cross build that of _PYTHON_HOST_PLATFORM.
_TARGET = sysconfig.get_platform().partition("-")[0]
# Paddle for Windows has the C++ ABI of MSVC, which cannot compile the kernels' vector types. So there are no
# custom ops there, and the module holds the kernels itself.
HAS_CUSTOM_OPS = _TARGET != "win"
MODULE = "_kernels.pyd" if _TARGET == "win" else "_kernels.abi3.so"
KERNELS = (
    MODULE if _TARGET == "win" else f"libpaddle_fusion_kernels.{'dylib' if _TARGET == 'macosx' else 'so'}"
)


class OpenMP(NamedTuple):
    parallel: int  # the address of GOMP_parallel
    max_threads: int  # and of omp_get_max_threads
    is_intels: bool

    def survives_fork(self) -> bool:
        """Intel's restarts in a child unless told not to, as importing joblib or scikit-learn tells it."""
        return self.is_intels and "KMP_INIT_AT_FORK" not in os.environ


def toolchain() -> dict[str, str]:
    """CMake's variables. On Windows Zig's Clang builds, since MinGW's GCC misaligns AVX spills."""
    if sys.platform != "win32":
        return {}
    variables = {"PF_PYTHON_LIBRARY": Path(sys.base_prefix, "libs/python3.lib").as_posix()}
    if "CXX" not in os.environ and (zig := find_spec("ziglang")) and zig.origin:
        program = Path(zig.origin).with_name("zig.exe").as_posix()
        variables["CMAKE_CXX_COMPILER"] = f"{program};c++;-target;x86_64-windows-gnu"
    return variables


def load_library(path: Path) -> ctypes.CDLL:
    """An undefined symbol fails here, and not on the first call."""
    return ctypes.CDLL(str(path), getattr(os, "RTLD_NOW", 0))


def paddles_openmp(paddle_root: Path) -> OpenMP | None:
    """The runtime of Paddle's matmul on Linux: Intel's where the wheel has one, and else GNU's."""
    if sys.platform != "linux":
        return None
    intel = paddle_root / "libs/libiomp5.so"
    try:
        runtime = ctypes.CDLL(str(intel) if intel.exists() else "libgomp.so.1")
    except OSError:  # this Paddle needs none
        return None
    parallel, max_threads = (
        ctypes.cast(function, ctypes.c_void_p).value or 0
        for function in (runtime.GOMP_parallel, runtime.omp_get_max_threads)
    )
    return OpenMP(parallel, max_threads, is_intels=intel.exists())


def in_forked_children(function: Callable[[], None]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=function)


def usable_cpus() -> int:
    """Those within the process's affinity and its container's quota."""
    was_set = "KMP_INIT_AT_FORK" in os.environ
    from joblib import cpu_count

    if not was_set:  # joblib's import sets it, which would cost Paddle's matmul its threads in a forked child
        os.environ.pop("KMP_INIT_AT_FORK", None)
    return cpu_count()
