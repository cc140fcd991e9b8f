"""Estimates a scan's likely rotations from its text lines. The model's output decides among them."""

from __future__ import annotations

import numpy as np
from PIL import Image

from paddle_fusion.documents.ink import ink_of

_STRIP = 128  # pixels. A line that is 3 degrees askew still keeps clear of the next over this length.
_LEAST_SIDE = 8  # pixels; a thinner image holds no line of print
_SHORT_SIDE = 1536  # a larger image is shrunk to about this


def likely_turns(image: Image.Image) -> list[int]:
    """Degrees anticlockwise that may set it upright, the likeliest first."""
    if min(image.size) < _LEAST_SIDE:
        return [0]
    ink = ink_of(image.reduce(max(1, round(min(image.size) / _SHORT_SIDE))))
    profiles = {turn: _profiles(np.rot90(ink, turn // 90)) for turn in (0, 90)}
    along, across = (_banding(profiles[turn]) for turn in (0, 90))
    turn = 90 if across > along else 0
    turns = [turn, turn + 180] if _ascender_lead(profiles[turn]) >= 0 else [turn + 180, turn]
    return turns + [0] * (turn == 90)  # it may be a figure, or a script that runs down the page


def _profiles(ink: np.ndarray) -> np.ndarray:
    """[strips, rows]: how many strokes each row of each upright strip crosses. A rule is at most one."""
    starts = ink[:, 1:] & ~ink[:, :-1]
    return np.add.reduceat(starts, np.arange(0, max(starts.shape[1], 1), _STRIP), axis=1, dtype="float32").T


def _banding(profiles: np.ndarray) -> float:
    """High if the strokes lie in thin, dense bands, as those of lines of text do."""
    is_clear = profiles <= 0.1 * profiles.max(1, keepdims=True)
    total = 0.0
    for profile, start, stop in _bands(profiles, is_clear):
        total += profile[start:stop].sum() * (profile[start:stop].mean() / (stop - start)) ** 0.5
    return total / max(profiles.sum(), 1)


def _bands(profiles: np.ndarray, is_clear: np.ndarray) -> list[tuple[np.ndarray, int, int]]:
    found = []
    for profile, clear in zip(profiles, is_clear, strict=True):
        edges = np.flatnonzero(np.diff(np.concatenate([[True], clear, [True]])))
        found += [(profile, start, stop) for start, stop in edges.reshape(-1, 2) if stop - start > 3]
    return found


def _ascender_lead(profiles: np.ndarray) -> float:
    """In Latin print, more strokes rise above the small letters than hang below them."""
    lead = 0.0
    for profile, start, stop in _bands(profiles, profiles == 0):
        line = profile[start:stop]
        core = np.flatnonzero(line > line.max() / 2)
        lead += np.sign(line[: core[0]].sum() - line[core[-1] + 1 :].sum())
    return lead
