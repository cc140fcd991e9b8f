"""Finds the printed areas of a page image, to detect blank pages and the gaps between text lines."""

from __future__ import annotations

from enum import Enum, auto
from itertools import pairwise

import numpy as np
from PIL import Image, ImageChops, ImageFilter

_LONG_ASPECT = 2  # a page that is longer than this may be read in pieces
_PIECE = 2048  # pixels: what a model shrinks a page to
_CELL = 16  # pixels; the paper's colour is the median of 5 x 5 cells
# Levels of contrast. Print that shows through a sheet stays under the first, and dust under the last.
_SHOW_THROUGH, _FAINT, _DARK = 28, 40, 90
_STROKE_SIDE = 1000  # pixels. With its short side at this length, a page's strokes are 1 to 3 wide.
# How strong a cell's strokes must be to count, on smooth paper and on the grainiest. Sharp print that is
# 15 levels from the paper reaches the first. Paper blurs what shows through it, which weakens that.
_LEAST_STROKES = 3.0, 7.0
_STROKES = 4  # that a row of pixels crosses in a short word
_SPECK = 9  # pixels, in a square of 15 a side; the smallest letter has more

TOO_FAINT = "its marks are too faint to tell from print on the back; if they are text, raise the contrast"


class Marks(Enum):
    """What an image shows."""

    NONE = auto()  # only paper. On a scan, that includes grain, specks and traces of print from its back.
    FAINT = auto()  # faded print, or strong print from its back. A model makes up words for the latter.
    CLEAR = auto()


def contrast(image: Image.Image) -> np.ndarray:
    """How far each pixel is from the paper round it, in the channel that differs most. [height, width]"""
    cells = image.resize((-(-image.width // _CELL), -(-image.height // _CELL)), Image.Resampling.BOX)
    paper = cells.filter(ImageFilter.MedianFilter(5)).resize(image.size, Image.Resampling.BILINEAR)
    red, green, blue = ImageChops.difference(image, paper).split()
    return np.asarray(ImageChops.lighter(ImageChops.lighter(red, green), blue))


def ink_of(image: Image.Image) -> np.ndarray:
    return contrast(image) > _FAINT


def is_uniform(image: Image.Image) -> bool:
    return all(high - low <= 4 for low, high in image.getextrema())  # type: ignore[misc]


def marks_on(image: Image.Image) -> Marks:
    if is_uniform(image):
        return Marks.NONE
    if min(image.size) < 10 * _CELL:  # too small to tell paper from marks
        return Marks.CLEAR
    image = image.reduce(max(1, min(image.size) // _PIECE))
    counts = image.reduce(2).convert("L").histogram()
    if (paper := max(counts) / sum(counts)) > 0.9:  # it has no grain, so even a faint mark is meant
        return Marks.NONE if paper > 0.999 and _has_only_specks(image) else Marks.CLEAR
    top, left = image.height // 40, image.width // 40
    levels = contrast(image.filter(ImageFilter.BoxBlur(1)))
    margins = levels[:top], levels[-top:], levels[:, :left].T, levels[:, -left:].T
    inner = levels[top:-top, left:-left]
    is_empty = (inner > _DARK).mean() < 1e-5 and (inner > _SHOW_THROUGH).mean() < 1e-4
    if not is_empty or any(map(_has_print, margins)):
        return Marks.CLEAR
    sheet = image.crop((left, top, image.width - left, image.height - top))
    return Marks.FAINT if _has_faint_strokes(sheet.convert("L")) else Marks.NONE


def _has_faint_strokes(grey: Image.Image) -> bool:
    """Whether three cells in a line stand out from the grain. A word fills three, and a smudge fewer."""
    scale = min(1, _STROKE_SIDE / min(grey.size))
    grey = grey.resize((round(scale * grey.width), round(scale * grey.height)), Image.Resampling.BOX)
    fine, coarse = (np.asarray(grey.filter(ImageFilter.BoxBlur(x)), "float32") for x in (1, 4))
    rows, columns = grey.height // _CELL, grey.width // _CELL
    cells = (coarse - fine)[: rows * _CELL, : columns * _CELL].reshape(rows, _CELL, columns, _CELL)
    across, down = (np.percentile(abs(cells - cells.mean(x, keepdims=True)), 90, axis=(1, 3)) for x in (3, 1))
    least = np.clip(2 * np.percentile(across, 10), *_LEAST_STROKES)
    weaker, stronger = np.minimum(across, down), np.maximum(across, down)
    marked = (weaker > least) & (weaker > 0.7 * stronger)  # a crease or a ruled line varies one way only
    return any((x[:-2] & x[1:-1] & x[2:]).any() for x in (marked, marked.T))


def _has_print(margin: np.ndarray) -> bool:
    """Along a row of a margin, print alternates with paper. The shadow of the sheet's edge does not."""
    for row in margin:
        is_dark = row[(row > 2 * _SHOW_THROUGH) | (row < _SHOW_THROUGH)] > _FAINT
        if np.count_nonzero(is_dark[1:] > is_dark[:-1]) >= _STROKES:
            return True
    return False


def _has_only_specks(image: Image.Image) -> bool:
    marks = Image.fromarray(contrast(image) > 4).convert("L")
    return np.asarray(marks.filter(ImageFilter.BoxBlur(7))).max() <= 255 * _SPECK / 15**2


def is_long(size: tuple[float, float]) -> bool:
    return max(size) > _LONG_ASPECT * min(size)


def piece_count(size: tuple[int, int]) -> int:
    """More than 1 if the page would lose a third of its resolution, or more, by being read whole."""
    length = max(_PIECE, 4 * min(size) // 3)
    return -(-max(size) // length) if is_long(size) and max(size) > 1.5 * length else 1


def pieces(image: Image.Image, count: int) -> list[tuple[int, int, int, int]]:
    """Boxes that cut the page into about equal parts, between its lines. A wide strip is cut into columns."""
    is_strip = image.width > _LONG_ASPECT * image.height
    ink = ink_of(image).sum(0 if is_strip else 1)
    busy, reach, cuts = np.convolve(ink, np.ones(min(9, len(ink))), "same"), len(ink) // (8 * count), [0]
    for index in range(1, count):
        near = np.arange(-reach, reach + 1)
        near = index * len(ink) // count + near[np.argsort(abs(near), kind="stable")]
        cuts.append(int(near[busy[near].argmin()]))
    spans = [(a, b) for a, b in pairwise([*cuts, len(ink)]) if a < b]
    return [(a, 0, b, image.height) if is_strip else (0, a, image.width, b) for a, b in spans]
