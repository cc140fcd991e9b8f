"""The frequencies of each RoPE scaling type (radians per position, one per channel pair), in float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core.tensors import dtype_name, to_device_of
from paddle_fusion.rotary.settings import Settings


@dataclass(frozen=True)
class Spectrum:
    """Frequencies, and the magnitude of cos and sin, that are the same at every length."""

    frequencies: np.ndarray
    magnitude: float = 1.0

    def at(self, length: float) -> Spectrum:
        """The fixed spectrum that serves a call of this length."""
        return self

    def on_device(self, length: Tensor) -> tuple[Tensor, Tensor | float]:
        """`at`, for a floating-point length that the host cannot read; on its device and in its dtype."""
        return _constant(self.frequencies, length), self.magnitude

    def equals(self, other: Spectrum) -> bool:
        return self is other or (
            self.magnitude == other.magnitude and np.array_equal(self.frequencies, other.frequencies)
        )


@dataclass(frozen=True, kw_only=True)
class _DynamicNTK(Spectrum):
    factor: float
    limit: float

    def at(self, length: float) -> Spectrum:
        if length <= self.limit:
            return self
        stretch = 1 + self.factor * (length / self.limit - 1)
        return Spectrum(self.frequencies * stretch ** _ntk_exponents(len(self.frequencies)))

    def on_device(self, length: Tensor) -> tuple[Tensor, Tensor | float]:
        stretch = 1 + self.factor * (length / self.limit - 1).clip(min=0)
        exponents = _constant(_ntk_exponents(len(self.frequencies)), length)
        return _constant(self.frequencies, length) * paddle.pow(stretch, exponents), 1.0


@dataclass(frozen=True, kw_only=True)
class _LongRoPE(Spectrum):
    long: Spectrum
    limit: float

    def at(self, length: float) -> Spectrum:
        return self.long if length > self.limit else self

    def on_device(self, length: Tensor) -> tuple[Tensor, Tensor | float]:
        short, long = (_constant(np.append(x.frequencies, x.magnitude), length) for x in (self, self.long))
        is_long = (length > self.limit).astype(length.dtype)
        chosen = long * is_long + short * (1 - is_long)
        return chosen[:-1], chosen[-1]


def _constant(values: np.ndarray, like: Tensor) -> Tensor:
    return to_device_of(like, values.astype(dtype_name(like)))


def plain_frequencies(dim: int, base: float) -> np.ndarray:
    return float(base) ** (-np.arange(0, dim, 2) / dim)


def _ntk_exponents(pairs: int) -> np.ndarray:
    """Raising the base by s^(dim / (dim - 2)) multiplies frequency i by s^(-i / (pairs - 1))."""
    return -np.arange(pairs) / max(pairs - 1, 1)


def _default(dim: int, base: float, settings: Settings) -> Spectrum:
    return Spectrum(plain_frequencies(dim, base))


def _linear(dim: int, base: float, settings: Settings) -> Spectrum:
    return Spectrum(plain_frequencies(dim, base) / settings.positive("factor"))


def _ntk(dim: int, base: float, settings: Settings) -> Spectrum:
    return Spectrum(plain_frequencies(dim, base) * settings.positive("factor") ** _ntk_exponents(dim // 2))


def _dynamic(dim: int, base: float, settings: Settings) -> Spectrum:
    if alpha := settings.weight("alpha"):  # HunYuan's name for a fixed stretch
        return Spectrum(plain_frequencies(dim, base) * alpha ** _ntk_exponents(dim // 2))
    factor, limit = settings.positive("factor"), settings.max_length()
    return _DynamicNTK(plain_frequencies(dim, base), factor=factor, limit=limit)


def _blend(frequencies: np.ndarray, factor: float, kept: np.ndarray) -> np.ndarray:
    """From frequencies / factor where `kept` <= 0 to the frequencies themselves where it is >= 1."""
    kept = kept.clip(0, 1)
    return frequencies * (kept + (1 - kept) / factor)


def _llama3(dim: int, base: float, settings: Settings) -> Spectrum:
    """Slows the pairs that turned fewer than `low` times in training, and keeps those above `high`."""
    factor, low, high = map(settings.positive, ("factor", "low_freq_factor", "high_freq_factor"))
    if high < low:
        raise ValueError(f"high_freq_factor is {high}; expected at least low_freq_factor, {low}")
    frequencies = plain_frequencies(dim, base)
    turns = frequencies * settings.positive("original_max_position_embeddings") / math.tau
    kept = (turns - low) / (high - low) if high > low else np.sign(turns - low)  # Llama 4 has them equal
    return Spectrum(_blend(frequencies, factor, kept))


def yarn_magnitude(factor: float, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _yarn(dim: int, base: float, settings: Settings) -> Spectrum:
    """As Llama 3 between `beta_slow` and `beta_fast` turns, but linear in the pair's index."""
    trained = settings.trained_length()
    implied = "original_max_position_embeddings" in settings.fields and "factor" not in settings.fields
    factor = settings.max_length() / trained if implied else settings.positive("factor")
    fast, slow = settings.weight("beta_fast") or 32, settings.weight("beta_slow") or 1
    if fast < slow:
        raise ValueError(f"beta_fast is {fast}; expected at least beta_slow, {slow}")
    if base <= 1:
        raise ValueError(f"base is {base}; expected more than 1 for rope type 'yarn'")
    first, last = (dim / 2 * math.log(trained / (math.tau * turns), base) for turns in (fast, slow))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    kept = 1 - (np.arange(dim // 2) - first) / ((last - first) or 0.001)

    above, below = settings.weight("mscale"), settings.weight("mscale_all_dim")
    if not (above and below):
        above, below = 1, 0
    magnitude = yarn_magnitude(factor, above) / yarn_magnitude(factor, below)
    frequencies = _blend(plain_frequencies(dim, base), factor, kept)
    return Spectrum(frequencies, settings.positive("attention_factor", magnitude))


def _longrope(dim: int, base: float, settings: Settings) -> Spectrum:
    trained = settings.trained_length()

    def magnitude(name: str) -> float:
        if given := settings.positive(name, None) or settings.positive("attention_factor", None):
            return given
        factor = settings.positive("factor", None) or settings.max_length() / trained
        return math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(trained, 2)))

    short, long = (
        plain_frequencies(dim, base) / settings.per_pair(name, dim // 2)
        for name in ("short_factor", "long_factor")
    )
    return _LongRoPE(
        short, magnitude("short_mscale"), long=Spectrum(long, magnitude("long_mscale")), limit=trained
    )


def _proportional(dim: int, base: float, settings: Settings) -> Spectrum:
    """The full width's spectrum, of which only the fastest `partial_rotary_factor` of the pairs turn."""
    if (share := settings.positive("partial_rotary_factor", 1)) > 1:
        raise ValueError(f"partial_rotary_factor is {share}; expected at most 1")
    turning = np.arange(dim // 2) < int(share * dim // 2)
    return Spectrum(plain_frequencies(dim, base) * turning / settings.positive("factor", 1))


def _axial(dim: int, base: float, settings: Settings) -> Spectrum:
    """2-D vision RoPE: the spectrum of half the width, once for rows and once for columns."""
    if dim % 4:
        raise ValueError(f"dim is {dim}; expected a multiple of 4 for rope type 'axial'")
    return Spectrum(np.tile(plain_frequencies(dim // 2, base), 2))


RULES: dict[str, Callable[[int, float, Settings], Spectrum]] = {
    "default": _default,
    "linear": _linear,
    "ntk": _ntk,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
    "axial": _axial,
}
