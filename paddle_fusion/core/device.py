"""Which devices exist, which one is current, and which one holds a tensor."""

from __future__ import annotations

import os

import paddle
from paddle import Tensor
from paddle.base import core, framework

_ALIASES = {"cuda": "gpu", "dcu": "rocm", "hpu": "intel_hpu"}


def _gpu_name() -> str:
    # A ROCm build also says that it is compiled with CUDA, and names its places "gpu".
    return "rocm" if paddle.is_compiled_with_rocm() else "gpu"


def present_devices() -> dict[str, int]:
    """Each device type that Paddle can use now, with its number of cards."""
    counts = {"cpu": 1}
    if paddle.is_compiled_with_cuda() or paddle.is_compiled_with_rocm():
        counts[_gpu_name()] = paddle.device.cuda.device_count()
    if paddle.is_compiled_with_xpu():
        counts["xpu"] = core.get_xpu_device_count()
    for name in paddle.device.get_all_custom_device_type() or ():
        counts[name] = core.get_custom_device_count(name)
    return {name: count for name, count in counts.items() if count}


def _type_of(place: core.Place) -> str:
    if place.is_gpu_place():
        return _gpu_name()
    if place.is_xpu_place():
        return "xpu"
    if place.is_custom_place():
        return place.custom_device_type()
    return "cpu"


def device_of(x: Tensor) -> str:
    """The type of the device that holds `x`; in a static graph, the current device."""
    return _type_of(x.place) if isinstance(x, Tensor) else get_env_device()


def get_env_device() -> str:
    """The current device type: "gpu", "rocm", "xpu", "cpu", or a plugin's name such as "npu"."""
    place = core.Place()
    place.set_place(framework._current_expected_place_())
    return _type_of(place)


def apply_device_variable() -> None:
    """Makes `PADDLE_FUSION_DEVICE` Paddle's default device."""
    request = os.environ.get("PADDLE_FUSION_DEVICE", "").strip()
    if request.lower() in ("", "auto"):
        return
    name, colon, index = request.lower().partition(":")
    name = _ALIASES.get(name, name)
    if name == "gpu":
        name = _gpu_name()
    present = {"cpu": 1} if request.lower() == "cpu" else present_devices()
    name = next((known for known in present if known.lower() == name), name)
    if name not in present or (colon and not (index.isdecimal() and int(index) < present[name])):
        listing = ", ".join(
            known if known == "cpu" else f"{known}:{card}"
            for known, count in present_devices().items()
            for card in range(count)
        )
        raise ValueError(f"PADDLE_FUSION_DEVICE is {request!r}, but the devices present are: {listing}")
    paddle.set_device("cpu" if name == "cpu" else f"{'gpu' if name == 'rocm' else name}{colon}{index}")
