"""Maps each channel to its RoPE frequency and, for M-RoPE, to its position axis."""

from __future__ import annotations

import numpy as np

from paddle_fusion.core import checks
from paddle_fusion.rotary.settings import Settings


def pair_of_channel(pairs: int, interleaved: bool) -> np.ndarray:
    return np.repeat(np.arange(pairs), 2) if interleaved else np.tile(np.arange(pairs), 2)


def axis_of_pair(pairs: int, settings: Settings) -> tuple[int, np.ndarray]:
    """The number of position axes, and each pair's.

    Sections [4, 2, 2] give TTTTHHWW, or THWTHWTT if interleaved. With time last, [3, 3, 2] gives HWHWHWTT.
    """
    sections = [pairs // 2] * 2 if settings.rope_type == "axial" else settings.fields.get("mrope_section")
    take_turns = settings.flag("mrope_interleaved", False)
    time_last = settings.flag("mrope_time_last", False)
    if sections is None:
        if take_turns or time_last:
            raise ValueError(
                f"mrope_section is missing; mrope_{'interleaved' if take_turns else 'time_last'} needs it"
            )
        return 1, np.zeros(pairs, np.int64)
    if np.ndim(sections) != 1:
        raise TypeError(f"mrope_section is {sections!r}; expected a list of integers, one per position axis")
    for size in sections:
        checks.integer("an entry of mrope_section", size)
    if sum(sections) != pairs:
        raise ValueError(f"mrope_section is {list(sections)}; expected a sum of {pairs}, dim / 2")
    count = len(sections)
    if time_last:
        if take_turns or count != 3 or sections[0] != sections[1]:
            raise ValueError(f"mrope_section is {list(sections)}; expected [n, n, time], not interleaved")
        return 3, np.array([1, 2] * sections[0] + [0] * sections[2], np.int64)
    if not take_turns:
        return count, np.repeat(np.arange(count), sections)
    axes = np.zeros(pairs, np.int64)
    for axis in range(1, count):
        axes[axis : count * sections[axis] : count] = axis
    return count, axes
