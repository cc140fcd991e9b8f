"""Loads the native libraries, and holds their settings: instruction set and threads."""

from __future__ import annotations

import ctypes
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle
from paddle.base import core

from paddle_fusion.native import binding, toolchain

_ISAS = tuple(toolchain.ISA_FLAGS)  # in the kernel library's numbering

_library: ctypes.CDLL | None = None
_failure: str | None = "the native libraries have not been loaded"
_cuda_failure: str | None = None
_threads_without_library = 0

# `load` replaces these with the binding's quick versions, from custom_ops/bindings/{eager,signature}.h.
run_op: Callable[..., Any] = paddle._C_ops._run_custom_op
signature: Callable[..., bytes | None] = lambda *arguments: None  # noqa: E731


def load() -> None:
    """Registers the custom ops with Paddle, or warns that the `paddle` backend will serve instead."""
    global _library, _failure, _cuda_failure, run_op, signature
    cap = os.environ.get("PADDLE_FUSION_CPU_ISA", "").strip()
    isa_number = _isa_number(cap if cap.lower() not in ("", "auto") else _ISAS[-1], "PADDLE_FUSION_CPU_ISA")
    try:
        library = _load_kernels()
        _share_paddles_threads(library)
        path = str(binding.safe_binding())
        ops = ctypes.PyDLL(path, os.RTLD_NOW)  # an undefined symbol fails here, and not on the first call
        core.load_op_meta_info_and_register_op(path)
    except (toolchain.BuildError, OSError) as error:
        _failure = str(error)
        warnings.warn(f"paddle_fusion falls back to pure Paddle on the CPU: {error}", stacklevel=2)
        return
    library.pf_cap_isa(isa_number)
    _library, _failure, _cuda_failure = library, None, toolchain.cuda_failure(Path(path).parent)
    ops.pf_python_functions.restype = ctypes.py_object
    run_op, signature = ops.pf_python_functions(ctypes.py_object(run_op), ctypes.py_object(core._has_grad))


def _load_kernels() -> ctypes.CDLL:
    record = toolchain.read_record(binding.INSTALLED)
    if record.get("kernels") != toolchain.digest(binding.KERNELS):  # a truncated library would crash dlopen
        cause = record.get("failure", "they are missing or damaged")
        raise toolchain.BuildError(f"no native kernels: {cause}; reinstall with a C++ compiler at hand")
    return ctypes.CDLL(str(binding.KERNELS))


def _share_paddles_threads(library: ctypes.CDLL) -> None:
    """Paddle's matmul runs on the Intel OpenMP runtime where the wheel has one, and else on GNU's."""
    intel = Path(paddle.__file__).parent / "libs/libiomp5.so"
    runtime = ctypes.CDLL(str(intel) if intel.exists() else "libgomp.so.1")
    library.pf_use_openmp(runtime.GOMP_parallel, runtime.omp_get_max_threads)
    if not intel.exists():  # GNU's runtime hangs in a forked child
        os.register_at_fork(after_in_child=lambda: library.pf_use_openmp(None, None))


def _isa_number(name: str, source: str) -> int:
    if (clean := name.lower().replace("-", "")) not in _ISAS:
        raise ValueError(f"{source} is {name!r}; expected one of {', '.join(_ISAS)}")
    return _ISAS.index(clean)


def failure() -> str | None:
    """Why the native ops are not there; None if they are."""
    return _failure


def cuda_failure() -> str | None:
    """Why the native ops launch no CUDA kernels; None if they do."""
    return _failure or _cuda_failure


def isa() -> str | None:
    return _ISAS[_library.pf_isa()] if _library else None


def supported_isas() -> list[str]:
    return list(_ISAS[: _library.pf_best_isa() + 1]) if _library else []


def set_isa(name: str | None) -> None:
    """Caps the instruction set; None lifts the cap."""
    number = _isa_number(name or _ISAS[-1], "the instruction set")
    if _library:
        _library.pf_cap_isa(number)


def threads() -> int:
    if _library:
        return _library.pf_threads()
    return _threads_without_library or int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or 1)


def set_threads(n: int) -> None:
    global _threads_without_library
    _threads_without_library = n
    if _library:
        _library.pf_set_threads(n)
