"""The packed form of a linear layer's weight. It lives in memory only; checkpoints never hold it.

A weight [K, N] becomes [ceil(N / PANEL), K, PANEL], zero-padded, so that the kernel reads each panel of
columns as one sequential stream. An int8 weight comes with one float32 scale per column.
"""

from __future__ import annotations

import paddle
from paddle import Tensor

PANEL = 16  # kPanel in custom_ops/args.h
WEIGHT_DTYPES = ("float32", "bfloat16", "float16", "int8")


@paddle.no_grad()
def pack(weight: Tensor, dtype: str) -> tuple[Tensor, Tensor | None]:
    """Returns (panels, scales or None)."""
    weight, scales = weight.detach(), None
    if dtype == "int8":
        weight = weight.astype("float32")
        scales = weight.abs().max(axis=0) / 127
        weight = paddle.round(weight / scales.clip(min=1e-30))
    elif dtype == "float16" and weight.dtype != paddle.float16:
        # On a CPU, Paddle's cast turns values near 2^-80 into values near 2^-15, and in 3.0 it truncates.
        weight = paddle.to_tensor(weight.astype("float32").numpy().astype("float16"), place=weight.place)
    depth, width = weight.shape
    if padding := -width % PANEL:
        weight = paddle.concat([weight, paddle.zeros_like(weight[:, :1]).expand([depth, padding])], axis=1)
    panels = weight.reshape([depth, -1, PANEL]).transpose([1, 0, 2])
    return paddle.cast(panels.contiguous(), dtype), scales


def unpack(panels: Tensor, scales: Tensor | None, width: int) -> Tensor:
    """The float32 [K, width] weight that `panels` stands for."""
    weight = panels.astype("float32").transpose([1, 0, 2]).flatten(1)[:, :width]
    return weight if scales is None else weight * scales
