"""Paddle looks for plugins once, on import, so each simulated device needs a process of its own.

The tests in `on_device` run in those processes, and on real accelerators.
"""

import os

import pytest

import paddle_fusion as pf
from paddle_fusion.native.build import BuildError
from paddle_fusion.native.framework import ONLY_CPU_EXISTS
from tools.simulated_device.build import variables

collect_ignore = ["on_device"] if pf.get_env_device() == "cpu" else []

# glibc then reuses the references' large arrays, and does not fault each one in anew.
KEEP_FREED_MEMORY = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(10**9))


@pytest.fixture
def simulate(run_python):
    """Runs `-m MODULE` or a script on a simulated device."""
    if not ONLY_CPU_EXISTS:
        pytest.skip("a simulated device must be the only accelerator")

    def run(device, *program, check=True, **extra):
        try:
            environment = variables(device) | {"PADDLE_FUSION_DEVICE": "", "PADDLE_FUSION_BACKEND": ""}
        except BuildError as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no simulated device: {error}")
        environment |= KEEP_FREED_MEMORY | extra
        return run_python("-m", "tools.simulated_device", device, *program, check=check, **environment)

    return run
