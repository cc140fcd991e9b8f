"""Reads safetensors weights. Each tensor is memory-mapped separately, and unmapped when it is freed."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core.device import get_env_device
from paddle_fusion.core.stock_layers import LayerNorm
from paddle_fusion.models.folder import weight_files
from paddle_fusion.nn import FusedLinear
from paddle_fusion.nn.packed import dtypes_named

# NumPy has no bfloat16, and Paddle reads uint16 as its bits.
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "uint16"}
_LOSSLESS = {"F16": "float16", "BF16": "bfloat16"}  # the weight_dtype that rounds nothing, if not float32


class _Entry(NamedTuple):
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


class Checkpoint:
    """Every reader takes the shape that the config implies, and refuses another."""

    def __init__(
        self, folder: Path, weight_dtype: str | None = None, compute_dtype: str | None = None
    ) -> None:
        self._weight_dtype, self.compute_dtype = dtypes_named(weight_dtype, compute_dtype)
        self._entries: dict[str, _Entry] = {}
        for path in weight_files(folder):
            self._entries |= _entries_of(path)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entries[name].shape if name in self else ()

    def weight_dtype(self, *layers: str) -> str:
        """For these layers' weights: the dtype that was asked for, or else the one they are stored in."""
        prefixes = tuple(f"{layer}." for layer in layers)
        stored = {
            _LOSSLESS.get(entry.dtype, "float32")
            for name, entry in self._entries.items()
            if name.startswith(prefixes) and len(entry.shape) > 1
        }
        return self._weight_dtype or (stored.pop() if len(stored) == 1 else "float32")

    def stored(self, name: str, *shape: int) -> Tensor:
        """A tensor in the checkpoint's own dtype. On the CPU it is read only where it is used."""
        return as_tensor(self.mapped(name, shape))

    def float32(self, name: str, *shape: int) -> Tensor:
        return as_tensor(widened(self.mapped(name, shape)))

    def layer_norm(self, name: str, width: int, eps: float) -> LayerNorm:
        norm = LayerNorm(width, eps)
        for key, parameter in norm.named_parameters():
            parameter.set_value(self.float32(f"{name}.{key}", width))
            parameter.stop_gradient = True
        return norm

    def linear(
        self, widths: Mapping[str, int], *inputs: int, bias: bool = False, activation: str | None = None
    ) -> FusedLinear:
        """The layers named in `widths`, side by side. Each weight is stored as [width, *inputs]."""
        weights = [
            as_tensor(self.mapped(f"{name}.weight", (width, *inputs)).reshape(width, -1)).T
            for name, width in widths.items()
        ]
        return FusedLinear(
            weights,
            [self.float32(f"{name}.bias", width) if bias else None for name, width in widths.items()],
            weight_dtype=self.weight_dtype(*widths),
            activation=activation,
            compute_dtype=self.compute_dtype,
        )

    def mapped(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self:
            raise ValueError(f"the checkpoint has no {name}; expected it, by config.json")
        entry = self._entries[name]
        if entry.shape != shape:
            raise ValueError(f"{name} has shape {list(entry.shape)}; expected {list(shape)}, by config.json")
        if entry.dtype not in _DTYPES:
            raise ValueError(f"{name} is stored as {entry.dtype}; expected one of {', '.join(_DTYPES)}")
        array = np.memmap(entry.path, _DTYPES[entry.dtype], "c", entry.offset, shape)
        return np.require(array, requirements=["ALIGNED", "ENSUREARRAY"])  # the format allows any offset


def _entries_of(path: Path) -> dict[str, _Entry]:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise ValueError(f"{path.parent} has no {path.name}; expected weights in the safetensors format")
    try:
        with safe_open(path, "np") as validated:
            names = validated.keys()
    except (OSError, SafetensorError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    with path.open("rb") as file:  # the header's length, the header, and then the tensors
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    return {
        name: _Entry(path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
        if name in names
    }


def widened(array: np.ndarray) -> np.ndarray:
    """A float32 copy."""
    if array.dtype == "uint16":
        return np.left_shift(array, 16, dtype="uint32").view("float32")
    return array.astype("float32")


def as_tensor(array: np.ndarray) -> Tensor:
    if get_env_device() == "cpu":
        return Tensor(array, place=paddle.CPUPlace(), zero_copy=True)
    return paddle.to_tensor(array)
