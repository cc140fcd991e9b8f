"""Compiles the plugin once for the installed Paddle, and lays it out as each vendor's folder."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from paddle_fusion.native import toolchain
from tools.simulated_device.devices import DEVICES

SOURCES = Path(__file__).parent
CACHE = SOURCES.parents[1] / "build" / "simulated_device"


def _compile(library: Path) -> None:
    compiler, (compile_flags, link_flags) = toolchain.default_compiler(), toolchain.paddle_flags()
    objects = {source: library.with_name(f"{source.stem}.o") for source in sorted(SOURCES.glob("*.cc"))}
    flags = ["-std=c++17", "-fPIC", "-O1", *compile_flags]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(toolchain.run, ([*compiler, *flags, "-c", s, "-o", o] for s, o in objects.items())))
    partial = library.with_suffix(".partial")
    toolchain.run([*compiler, "-shared", *objects.values(), *link_flags, "-o", partial])
    partial.replace(library)


def plugin_folder(device_type: str) -> Path:
    """A `CUSTOM_DEVICE_ROOT` in which Paddle finds a device of this type."""
    sources = b"".join(path.read_bytes() for path in sorted([*SOURCES.glob("*.cc"), *SOURCES.glob("*.h")]))
    build = CACHE / f"{toolchain.paddle_identity()}-{hashlib.sha256(sources).hexdigest()[:12]}"
    name = "intel-hpu" if device_type == "intel_hpu" else f"custom-{device_type}"
    library, plugin = build / "plugin.so", build / device_type / f"libpaddle-{name}.so"
    plugin.parent.mkdir(parents=True, exist_ok=True)
    with (build / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _compile(library)
        if not plugin.exists():
            Path(shutil.copy(library, plugin.with_suffix(".partial"))).replace(plugin)
    return plugin.parent


def variables(device: str) -> dict[str, str]:
    """What to add to a new process's environment so that it finds this device."""
    return {
        "SIMULATED_DEVICE": device,
        "CUSTOM_DEVICE_ROOT": str(plugin_folder(DEVICES[device].plugin)),
        "FLAGS_use_stride_kernel": "0",  # the plugin has no `contiguous` kernel
        "GLOG_minloglevel": "2",
    }
