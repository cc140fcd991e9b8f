"""Compiles the simulated-device plugin once for the installed Paddle, with a folder for each vendor."""

from __future__ import annotations

import shutil
from pathlib import Path

from filelock import FileLock

from paddle_fusion.native import build
from tools.simulated_device.devices import DEVICES

SOURCES = Path(__file__).parent
CACHE = SOURCES.parents[1] / "build" / "simulated_device"


def plugin_folder(device_type: str) -> Path:
    """A `CUSTOM_DEVICE_ROOT` in which Paddle finds a device of this type."""
    folder = CACHE / f"{build.paddle_identity()}-{build.sources_digest(SOURCES)[:12]}"
    name = "intel-hpu" if device_type == "intel_hpu" else f"custom-{device_type}"
    library, plugin = folder / "libplugin.so", folder / device_type / f"libpaddle-{name}.so"
    plugin.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not library.exists():
            build.cmake(SOURCES, folder, PF_PADDLE_ROOT=build.paddle_root())
        if not plugin.exists():
            Path(shutil.copy(library, plugin.with_suffix(".partial"))).replace(plugin)
    return plugin.parent


def variables(device: str) -> dict[str, str]:
    """What to add to a new process's environment so that it finds this device."""
    return {
        "SIMULATED_DEVICE": device,
        "CUSTOM_DEVICE_ROOT": str(plugin_folder(DEVICES[device].plugin)),
        "FLAGS_use_stride_kernel": "0",  # the plugin has no `contiguous` kernel
        "SIMULATED_KERNELS": str(DEVICES[device].kernel_list) if DEVICES[device].ordinary_kernels else "",
        "GLOG_minloglevel": "2",
        # For `traffic`, which lowers the level above. Paddle frees a value of over 15 characters twice.
        "GLOG_vmodule": "kernel_fact*=3",
    }
