"""The backends, in the order in which dispatch tries them.

A backend is a module here with `KERNELS`, a dict from operator name to `Kernel`. It is imported
when a tensor on one of its devices first needs it.
"""

from __future__ import annotations

import os
from importlib import import_module

from paddle_fusion.core.kernel import Kernel

# Backend -> the device types that it serves; None is every device.
PRIORITY: dict[str, tuple[str, ...] | None] = {
    "cpu": ("cpu",),
    "cuda": ("gpu",),
    "fused_ln": ("gpu", "rocm"),
    "fast_ln": ("gpu", "rocm"),
    "incubate": ("gpu", "rocm", "xpu"),
    "memory_efficient": ("gpu",),
    "npu": ("npu",),
    "mlu": ("mlu",),
    "gcu": ("gcu",),
    "intel_hpu": ("intel_hpu",),
    "paddle": None,
}


def _cuda_is_enabled() -> bool:
    setting = os.environ.get("PADDLE_FUSION_CUDA", "")
    if (word := setting.strip().lower()) not in ("1", "true", "on", "yes", "", "0", "false", "off", "no"):
        raise ValueError(f"PADDLE_FUSION_CUDA is {setting!r}; expected 1 or 0")
    return word in ("1", "true", "on", "yes")


# These serve only when named. `cuda` has not run on a GPU: see docs/cuda.md.
_LEFT_OUT = () if _cuda_is_enabled() else ("cuda",)


def serves_device(backend: str, device: str) -> bool:
    devices = PRIORITY[backend]
    return devices is None or device in devices


def candidates(device: str) -> list[str]:
    """The backends that automatic dispatch tries on a device, best first."""
    return [backend for backend in PRIORITY if backend not in _LEFT_OUT and serves_device(backend, device)]


def kernel_of(backend: str, operator: str) -> Kernel | None:
    return import_module(f"{__name__}.{backend}").KERNELS.get(operator)
