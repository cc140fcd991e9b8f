"""Loads the CPU kernels' extension module, and configures its threading and instruction set."""

from __future__ import annotations

import os
import warnings
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from paddle.base import core

from paddle_fusion.native import build, framework, locations, system


class _Absent:
    """Stands for the module where it cannot be loaded. Dispatch then calls none of its functions."""

    def __getattr__(self, name: str) -> None:
        return None


def _import_kernels(folder: Path) -> Any:
    spec: Any = spec_from_file_location(f"{__package__}._kernels", folder / build.MODULE)
    module = module_from_spec(spec)
    module.use_framework(framework)
    return module


def _start_threads(module: Any) -> None:
    """Paddle's own where it has some to borrow. A forked child inherits no thread, and must wait for none."""
    openmp = system.paddles_openmp(build.paddle_root())

    def restart() -> None:
        if openmp and openmp.survives_fork():
            module.use_openmp(openmp.parallel, openmp.max_threads)
        else:
            module.use_own_threads(module.num_threads())
            core.set_num_threads(1)  # of Paddle's matmul

    if openmp:
        module.use_openmp(openmp.parallel, openmp.max_threads)
    else:
        module.use_own_threads(1)  # until core/threads.py sets the count
    system.in_forked_children(restart)


def _load() -> tuple[Any, Path | None, str | None]:
    try:
        folder = locations.kernels_folder()
        module = _import_kernels(folder)
        _start_threads(module)
    except (build.BuildError, ImportError, OSError, ValueError) as error:
        warnings.warn(f"paddle_fusion falls back to pure Paddle on the CPU: {error}", stacklevel=2)
        return _Absent(), None, str(error)
    if locations.is_stale(folder):
        warnings.warn(
            f"paddle_fusion's kernels were built before {locations.SOURCES} last changed; "
            "run `pip install -e .` to rebuild them",
            stacklevel=2,
        )
    return module, folder, None


kernels, folder, _failure = _load()


def failure() -> str | None:
    """Why the CPU kernels are not there; None if they are."""
    return _failure


def isa() -> str | None:
    return None if _failure else kernels.isa()


def supported_isas() -> list[str]:
    return [] if _failure else kernels.supported_isas()


def matrix_units() -> dict[str, str | None]:
    """The unit that serves each `compute_dtype`, or None where float32 does."""
    if _failure:
        return {"bfloat16": None, "int8": None}
    return {"bfloat16": kernels.bfloat16_unit(), "int8": kernels.int8_unit()}


def cpu_features() -> list[str]:
    return [] if _failure else kernels.cpu_features()


def set_isa(name: str | None, source: str = "the instruction set") -> None:
    """Caps the instruction set; None lifts the cap."""
    if _failure:
        return
    known = {isa.replace("_", ""): isa for isa in kernels.known_isas()}
    clean = name and name.lower().replace("-", "").replace("_", "")
    if clean and clean not in known:
        raise ValueError(f"{source} is {name!r}; expected one of {', '.join(known.values())}")
    kernels.cap_isa(known[clean] if clean else "")


def apply_isa_variable() -> None:
    cap = os.environ.get("PADDLE_FUSION_CPU_ISA", "").strip()
    set_isa(None if cap.lower() == "auto" else cap, "PADDLE_FUSION_CPU_ISA")


def release_free_memory() -> None:
    """Hands freed memory back to the system. The C library keeps what lies between blocks still in use."""
    if not _failure:
        kernels.release_free_memory()
