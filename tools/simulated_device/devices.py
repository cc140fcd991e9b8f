"""The simulated devices: the plugin that each one loads, and the built-in kernels that it has."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

F32, BF16, F16 = "float32", "bfloat16", "float16"
ALL, HALF = (F32, BF16, F16), (BF16, F16)


@dataclass(frozen=True)
class Device:
    """Paddle reserves the names gpu and xpu, so those devices load under another `plugin` type."""

    kind: str
    plugin: str
    kernels: dict[str, tuple[str, ...]] = field(default_factory=dict)  # op -> its dtypes
    gradients: bool = True
    capability: tuple[int, int] = (0, 0)
    chip_lacks: dict[str, tuple[str, ...]] = field(default_factory=dict)  # registered, but not in its list

    @property
    def kernel_list(self) -> Path:
        return Path(__file__).parent / "kernels" / f"{self.kind}.txt"

    @cached_property
    def ordinary_kernels(self) -> set[tuple[str, str]] | None:
        """(kernel, dtype) for each that the real plugin has. None for a GPU, which has all of the CPU's.

        A line of the list is "dtypes : kernels". The sources read are of mixed ages, and a kernel that was
        not found in them is left out, so a current plugin may have more. Reshapes are Paddle's own.
        """
        if self.kind in ("gpu", "rocm"):
            return None
        lines = [line.split(":") for line in self.kernel_list.read_text().splitlines() if line[0] != "#"]
        return {
            (name, dtype) for dtypes, names in lines for name in names.split() for dtype in dtypes.split()
        }


def _paddles_own(dtypes: tuple[str, ...], **attention: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    return {"fused_rotary_position_embedding": dtypes, "rms_norm": dtypes, "swiglu": dtypes, **attention}


_CUDA = _paddles_own(ALL, flash_attn=HALF, flash_attn_unpadded=HALF, memory_efficient_attention=ALL)

DEVICES = {
    "npu": Device("npu", "npu", {"swiglu": ALL}),
    "mlu": Device("mlu", "mlu", {"flash_attn": (F16,)}),
    "gcu": Device("gcu", "gcu", {"swiglu": ALL}, gradients=False),
    "intel_hpu": Device(
        "intel_hpu", "intel_hpu", _paddles_own(ALL, fused_dot_product_attention=ALL), gradients=False
    ),
    "gpu": Device("gpu", "sim_nvidia", _CUDA, capability=(8, 0)),
    "v100": Device("gpu", "sim_nvidia", _CUDA, capability=(7, 0)),
    # A ROCm build without bfloat16 kernels.
    "rocm": Device(
        "rocm", "sim_rocm", _paddles_own((F32, F16), flash_attn=(F16,), flash_attn_unpadded=(F16,))
    ),
    "xpu": Device(
        "xpu",
        "sim_kunlun",
        _paddles_own(ALL, flash_attn=ALL, flash_attn_unpadded=(F32, F16)),
        chip_lacks={"swiglu": (BF16,)},
    ),
    **{
        name: Device(name, name, _paddles_own(ALL, flash_attn=ALL, flash_attn_unpadded=HALF))
        for name in ("iluvatar_gpu", "metax_gpu")
    },
    "sdaa": Device("sdaa", "sdaa"),  # a plugin for which there is no backend
}
