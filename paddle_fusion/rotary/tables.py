"""Computes cos and sin tables: in float64 on the host if the positions are there, or else with Paddle ops."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core.amp import without_amp
from paddle_fusion.core.device import device_of
from paddle_fusion.core.tensors import dtype_name, is_empty, to_device_of
from paddle_fusion.rotary.channels import pair_of_channel
from paddle_fusion.rotary.scaling import Spectrum

Pair = tuple[Tensor, Tensor]

_FEW_TOKENS = 8  # up to here, computing rows is as quick as finding them
_ROWS_PER_TOKEN = 4  # a call may grow the cache to this many rows for each of its tokens


@dataclass(frozen=True)
class _HostRows:
    spectrum: Spectrum
    values: np.ndarray  # [2, N, R]: cos, sin


@dataclass(frozen=True)
class _DeviceRows:
    spectrum: Spectrum
    cos: Tensor  # [N, R]
    sin: Tensor


class Tables:
    """Builds and caches one embedding's tables. Not a Layer, so that `Layer.to` cannot round them."""

    def __init__(self, axis_of_pair: np.ndarray, interleaved: bool) -> None:
        self._axis_of_pair = axis_of_pair
        self._pair_of_channel = pair_of_channel(len(axis_of_pair), interleaved)
        # Neighbouring channels of one axis are looked up together, in runs of equal length.
        axes = axis_of_pair[self._pair_of_channel]
        self._run = int(np.gcd.reduce([len(axes), *(np.flatnonzero(np.diff(axes)) + 1)]))
        self._axis_of_run = axes[:: self._run]
        self._host: dict[type, _HostRows] = {}
        self._device: dict[tuple[str, str], _DeviceRows] = {}

    def first_rows(self, x: Tensor, spectrum: Spectrum, count: int) -> Pair:
        """Positions 0 to count - 1, as views [1, count, 1, R] of the cache. No user may get hold of them."""
        key = (dtype_name(x), str(x.place))
        rows = self._device.get(key)
        held = rows.cos.shape[0] if rows is not None and rows.spectrum.equals(spectrum) else 0
        if rows is None or not held or held < count:
            values = self._count_up(spectrum, max(count, 2 * held, 1), _host_dtype(x))
            rows = self._device[key] = _DeviceRows(spectrum, *_upload(x, values))
        shape = [1, count, 1, len(self._pair_of_channel)]
        return rows.cos[:count].reshape(shape), rows.sin[:count].reshape(shape)

    def on_host(self, x: Tensor, spectrum: Spectrum, positions: np.ndarray) -> Pair:
        """[axes or 1, ...] positions -> [..., R]. The cache changes the speed, never the values."""
        shape, dtype = positions.shape[1:], _host_dtype(x)
        positions = positions.reshape(len(positions), -1)
        rows = self._rows_covering(spectrum, positions, dtype)
        if rows is None:
            values = self._compute(spectrum, positions, dtype)
        elif len(positions) == 1:
            values = rows.take(positions[0], axis=1)
        else:
            runs = len(self._axis_of_run)
            index = (positions.astype(np.int64) * runs)[self._axis_of_run].T + np.arange(runs)
            values = rows.reshape(2, -1, self._run).take(index, axis=1)
        return _upload(x, values.reshape(2, *shape, len(self._pair_of_channel)))

    @without_amp
    def on_device(
        self, x: Tensor, spectrum: Spectrum, positions: Tensor, length: int | Tensor | None
    ) -> Pair:
        """As `on_host`, without reading a value: for accelerators and static graphs."""
        dtype = "float64" if device_of(x) == "cpu" or dtype_name(x) == "float64" else "float32"
        positions = positions.astype(dtype)
        if length is None and type(spectrum) is not Spectrum and not is_empty(positions):
            length = positions.max() + 1
        if length is None or isinstance(length, int):
            frequencies, magnitude = spectrum.on_device(
                to_device_of(positions, np.array([length or 0], dtype))
            )
        else:
            frequencies, magnitude = spectrum.on_device(length.astype(dtype))
        by_axis = positions.transpose([*range(1, len(positions.shape)), 0])
        if positions.shape[0] != 1:
            by_axis = paddle.index_select(by_axis, to_device_of(positions, self._axis_of_pair), axis=-1)
        # A product, not a matmul, which TF32 would round.
        angles = paddle.index_select(
            by_axis * frequencies, to_device_of(positions, self._pair_of_channel), axis=-1
        )
        return (angles.cos() * magnitude).astype(x.dtype), (angles.sin() * magnitude).astype(x.dtype)

    def _rows_covering(self, spectrum: Spectrum, positions: np.ndarray, dtype: type) -> np.ndarray | None:
        """The cached rows, grown if need be; None if these positions are better computed directly."""
        tokens = positions.shape[1]
        if tokens <= _FEW_TOKENS or positions.dtype.kind != "i" or positions.min() < 0:
            return None
        rows, needed = self._host.get(dtype), int(positions.max()) + 1
        held = rows.values.shape[1] if rows is not None and rows.spectrum.equals(spectrum) else 0
        if rows is None or held < needed:
            if needed > _ROWS_PER_TOKEN * tokens:
                return None
            values = self._count_up(spectrum, max(needed, 2 * held), dtype)
            rows = self._host[dtype] = _HostRows(spectrum, values)
        return rows.values

    def _count_up(self, spectrum: Spectrum, count: int, dtype: type) -> np.ndarray:
        return self._compute(spectrum, np.arange(count)[None], dtype)

    def _compute(self, spectrum: Spectrum, positions: np.ndarray, dtype: type) -> np.ndarray:
        """[axes or 1, T] -> [2, T, R]."""
        angles = (
            positions if len(positions) == 1 else positions[self._axis_of_pair]
        ).T * spectrum.frequencies
        halves = np.empty((2, *angles.shape), dtype)
        halves[0], halves[1] = np.cos(angles) * spectrum.magnitude, np.sin(angles) * spectrum.magnitude
        return halves.take(self._pair_of_channel, axis=2)


def _host_dtype(x: Tensor) -> type:
    return np.float64 if x.dtype == paddle.float64 else np.float32


def _upload(x: Tensor, values: np.ndarray) -> Pair:
    cos, sin = to_device_of(x, values[0]), to_device_of(x, values[1])
    return (cos, sin) if cos.dtype == x.dtype else (cos.astype(x.dtype), sin.astype(x.dtype))
