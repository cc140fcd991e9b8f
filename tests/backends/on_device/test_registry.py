"""What the package reads from Paddle's kernel registry is what the simulated device has."""

import pytest

from paddle_fusion.core.registry import registered_dtypes
from tools.simulated_device.devices import DEVICES


def test_each_ordinary_kernel_is_found(simulated):
    """An XPU lists some under older names, such as flatten_contiguous_range for flatten."""
    device = DEVICES[simulated]
    if device.ordinary_kernels is None:
        pytest.skip("it has all of the CPU's")
    missed = {x for x, dtype in device.ordinary_kernels if dtype not in registered_dtypes(device.kind, x)}
    assert missed == set()
