"""The backends, in the order in which dispatch tries them.

A backend is a module here with `KERNELS`, a dict from operator name to `Kernel`. It is imported
when a tensor on one of its devices first needs it.
"""

from __future__ import annotations

from importlib import import_module

from paddle_fusion.backends.kernel import Kernel

# Backend -> the device types that it serves; None is every device.
PRIORITY: dict[str, tuple[str, ...] | None] = {
    "cpu": ("cpu",),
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


def serves_device(backend: str, device: str) -> bool:
    devices = PRIORITY[backend]
    return devices is None or device in devices


def candidates(device: str) -> list[str]:
    """The backends that automatic dispatch tries on a device, best first."""
    return [backend for backend in PRIORITY if serves_device(backend, device)]


def kernel_of(backend: str, operator: str) -> Kernel | None:
    return import_module(f"{__name__}.{backend}").KERNELS.get(operator)
