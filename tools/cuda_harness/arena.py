"""Allocates tensors between guard bands, to catch out-of-bounds accesses.

Guard bands and new outputs read as NaN, so an out-of-bounds read or a missing write corrupts the result, and
an out-of-bounds write shows in a band.
"""

from __future__ import annotations

import math
from typing import Any, Protocol

import numpy as np

from . import reference
from .interface import ITEM_SIZES
from .operators import Shape, Tensor

_BAND, _POISON = 4096, 0xFF


class Memory(Protocol):
    stream: int | None

    def upload(self, data: np.ndarray) -> tuple[int, Any]:
        """Copies bytes to the device. Returns their address, a multiple of 16, and their owner."""

    def download(self, owner: Any) -> np.ndarray:
        """The bytes, once the stream's work is done."""


class Arena:
    """With `misaligned`, each input starts one element past an aligned address, as a view may."""

    def __init__(self, memory: Memory, misaligned: bool = False) -> None:
        self._memory, self._misaligned = memory, misaligned
        self._placed: list[Tensor] = []

    def _place(self, data: np.ndarray, shape: Shape, dtype: str, shift: int = 0) -> Tensor:
        start = _BAND + shift
        address, owner = self._memory.upload(np.pad(data, (start, _BAND), constant_values=_POISON))
        self._placed.append(Tensor(address + start, shape, dtype, (owner, start)))
        return self._placed[-1]

    def empty(self, shape: Shape, dtype: str) -> Tensor:
        return self._place(np.full(math.prod(shape) * ITEM_SIZES[dtype], _POISON, np.uint8), shape, dtype)

    def put(self, x: np.ndarray, dtype: str) -> Tensor:
        if dtype == "bfloat16":
            stored = (reference.round_to(x, dtype).view(np.uint32) >> 16).astype(np.uint16)
        else:
            stored = x.astype(dtype)
        data = np.frombuffer(stored.tobytes(), np.uint8)
        return self._place(data, x.shape, dtype, self._misaligned * ITEM_SIZES[dtype])

    def _parts(self, x: Tensor) -> list[np.ndarray]:
        owner, start = x.owner
        return np.split(self._memory.download(owner), [start, -_BAND])

    def get(self, x: Tensor) -> np.ndarray:
        data = self._parts(x)[1].tobytes()
        if x.dtype == "bfloat16":
            return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(x.shape)
        return np.frombuffer(data, x.dtype).reshape(x.shape)

    def stray_writes(self) -> list[str]:
        return [
            f"memory beside a {x.dtype} {list(x.shape)} tensor was written"
            for x in self._placed
            if any((band != _POISON).any() for band in self._parts(x)[::2])
        ]
