"""Looks up which kernels Paddle has registered for a device.

If a kernel is missing, Paddle runs the CPU's kernel instead, and copies the tensors to the host and back.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

import paddle
from paddle import Tensor
from paddle.base import core
from paddle.pir.core import vartype_to_datatype

from paddle_fusion.core.device import device_of
from paddle_fusion.core.tensors import dtype_name

_KERNEL_BACKENDS = {"gpu": ("GPU", "GPUDNN"), "rocm": ("GPU", "GPUDNN"), "xpu": ("XPU",)}


@cache
def _kernel_registry() -> Mapping[str, list[list[str]]]:
    """Kernel name -> a [backend, layout, dtype] for each variant that Paddle has."""
    return {
        name: [key.strip("()").split(", ") for key in variants]
        for name, variants in core._get_registered_phi_kernels("function").items()
    }


@cache
def _older_names() -> Mapping[str, str]:
    """Kernel name -> its op's name in an XPU's list, such as lookup_table_v2 for embedding."""
    return {kernel: op for op in core.get_all_op_names() if (kernel := core._get_phi_kernel_name(op)) != op}


def _xpu_runs(kernel: str, dtype: str) -> bool:
    """Each generation of XPU has a list of its own, which overrides the registry."""
    name = _older_names().get(kernel, kernel)
    listed = core.get_xpu_device_op_support_types(name, core.get_xpu_device_version(0))
    # Paddle lists them in its older enumeration, whose members never equal those of the newer.
    return getattr(paddle, dtype, None) in [vartype_to_datatype.get(x, x) for x in listed]


@cache
def registered_dtypes(device: str, *kernels: str) -> frozenset[str]:
    backends = _KERNEL_BACKENDS.get(device, (device,))
    return frozenset(
        dtype
        for kernel in kernels
        for backend, _, dtype in _kernel_registry().get(kernel, ())
        if backend in backends and (device != "xpu" or _xpu_runs(kernel, dtype))
    )


def lacks_kernel(kernel: str, x: Tensor) -> bool:
    """Whether that kernel would take `x` from its accelerator to the host."""
    device = device_of(x)
    return device != "cpu" and dtype_name(x) not in registered_dtypes(device, kernel)
