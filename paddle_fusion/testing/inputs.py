"""Generators for the input tensors of test cases."""

import math
from typing import Any

import numpy as np

from .spec import Input


def normal(
    *shape: int, mean: float = 0.0, spread: float = 1.0, dtype: str | None = None, trainable: bool = True
) -> Input:
    return Input(lambda random: mean + spread * random.standard_normal(shape), dtype, trainable)


def weight(width: int, dtype: str | None = None) -> Input:
    return normal(width, mean=1.0, spread=0.3, dtype=dtype)


def fixed(values: Any, dtype: str | None = None) -> Input:
    return Input(lambda _: np.array(values, dtype), dtype)


def ids(*shape: int, below: int, least: int = 0, dtype: str = "int64") -> Input:
    return Input(lambda random: random.integers(least, below, shape).astype(dtype), dtype)


def keep(*shape: int, share: float = 0.7) -> Input:
    return Input(lambda random: random.random(shape) < share, "bool")


def additive(*shape: int, hidden: float = -math.inf, dtype: str | None = None) -> Input:
    return Input(
        lambda random: np.where(random.random(shape) < 0.7, random.normal(size=shape), hidden), dtype
    )


def padding(keys: int, *lengths: int) -> Input:
    """[B, 1, 1, K]: each sequence's first keys, or its last for a negative length."""
    rows = [np.arange(keys) < n if n >= 0 else np.arange(keys) >= keys + n for n in lengths]
    return fixed(np.array(rows)[:, None, None], "bool")


def tables(
    *shape: int, prefix: str = "", dtype: str | None = None, trainable: bool = False
) -> dict[str, Any]:
    """Tables with no symmetry, so that a kernel which reads half of one fails."""
    return {prefix + name: normal(*shape, dtype=dtype, trainable=trainable) for name in ("cos", "sin")}


def rotary_angles(rows: int, width: int, base: float, interleaved: bool = False) -> np.ndarray:
    angles = np.arange(rows)[:, None] * base ** (-np.arange(0, width, 2) / width)
    return np.repeat(angles, 2, 1) if interleaved else np.tile(angles, 2)


def model_tables(rows: int, width: int, interleaved: bool = False, rank: int = 2) -> dict[str, Any]:
    angles = rotary_angles(rows, width, 10000.0, interleaved)
    angles = angles[None, :, None] if rank == 4 else angles
    style = {"interleaved": True} if interleaved else {}
    return {"cos": fixed(np.cos(angles)), "sin": fixed(np.sin(angles)), **style}
