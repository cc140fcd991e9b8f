"""Pages with known text, from Newton's Opticks, in the fonts that Matplotlib ships.

Each is a strip four times as wide as high, which granite-docling reads as five tiles, unstretched.
They are full, because it invents text where a page is blank, and prose is in two columns, because it loses
its place on lines as long as the strip. Such slips, in float32 too, would hide what rounding does.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

TEXT = Path(__file__).parents[1] / "benchmarks" / "opticks.txt"
WIDTH, HEIGHT, MARGIN = 2048, 512, 40
COLUMNS = ((MARGIN, WIDTH // 2 - 50), (WIDTH // 2 + 50, WIDTH - MARGIN))
WORDS_APART = 215  # between the starts of two pages


@dataclass(frozen=True)
class Page:
    name: str
    image: Image.Image
    text: str


def _font(name: str, size: int) -> ImageFont.FreeTypeFont:
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf")
    # The other engine is in some builds of Pillow only, and makes ligatures.
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


class Sheet:
    """Draws the book's words from `start` on, and remembers in reading order what it drew."""

    def __init__(self, start: int) -> None:
        words = TEXT.read_text("utf-8").replace("æ", "ae").split()  # Computer Modern has no æ
        self.words = deque(words[start:] + words[:start])
        self.image = Image.new("L", (WIDTH, HEIGHT), "white")
        self.draw = ImageDraw.Draw(self.image)
        self.written: list[str] = []

    def write(self, x: int, y: int, text: str, font: ImageFont.FreeTypeFont) -> None:
        self.draw.text((x, y), text, "black", font)
        self.written.append(text)

    def line(self, font: ImageFont.FreeTypeFont, width: int) -> str:
        """Takes as many words as fit."""
        line = self.words.popleft()
        while font.getlength(f"{line} {self.words[0]}") <= width:
            line += f" {self.words.popleft()}"
        return line

    def columns(self, font: str, size: int) -> None:
        face = _font(font, size)
        for left, right in COLUMNS:
            for y in range(MARGIN, HEIGHT - MARGIN - size, size * 3 // 2):
                self.write(left, y, self.line(face, right - left), face)


def _small_print(sheet: Sheet) -> None:
    """Type of 12 pixels, as 6 points are at 150 dpi."""
    sheet.columns("DejaVuSerif", 32)
    sheet.image = sheet.image.resize((WIDTH * 3 // 8, HEIGHT * 3 // 8), Image.Resampling.LANCZOS)


def _table(sheet: Sheet) -> None:
    body, bold = _font("DejaVuSans", 30), _font("DejaVuSans-Bold", 30)
    edges, height = (MARGIN, 200, 1330, 1670, WIDTH - MARGIN), 54
    rows = [["No.", "Passage", "Weight", "Distance"]]
    for number in range(1, 8):
        passage = sheet.line(body, edges[2] - edges[1] - 40)
        rows.append([str(number), passage, f"{number * 7919 % 10007 / 100:.2f}", str(number * 6133 % 9973)])
    for number, row in enumerate(rows):
        top = MARGIN + number * height
        for left, right, cell in zip(edges[:-1], edges[1:], row, strict=True):
            sheet.draw.rectangle((left, top, right, top + height), outline="black", width=2)
            sheet.write(left + 20, top + 10, cell, body if number else bold)


def _scan(sheet: Sheet) -> None:
    sheet.columns("STIXGeneral", 42)
    askew = sheet.image.rotate(0.8, Image.Resampling.BICUBIC, fillcolor="white")
    faded = 50 + 0.7 * np.asarray(askew.filter(ImageFilter.GaussianBlur(1.1)))
    random = np.random.RandomState(0)  # the one stream that NumPy promises never to change
    noisy = faded + random.normal(0, 16, faded.shape)
    noisy[random.random_sample(faded.shape) < 0.002] = 40
    sheet.image = Image.fromarray(noisy.clip(0, 255).astype("uint8"))


LAYOUTS: dict[str, Callable[[Sheet], None]] = {
    "small print": _small_print,
    "table": _table,
    "two columns": partial(Sheet.columns, font="DejaVuSerif", size=34),
    "noisy scan": _scan,
    "Computer Modern": partial(Sheet.columns, font="cmr10", size=40),
    "sans serif": partial(Sheet.columns, font="DejaVuSans", size=36),
    "italic": partial(Sheet.columns, font="STIXGeneralItalic", size=44),
    "monospace": partial(Sheet.columns, font="DejaVuSansMono", size=32),
}


def render(name: str) -> Page:
    sheet = Sheet(list(LAYOUTS).index(name) * WORDS_APART)
    LAYOUTS[name](sheet)
    return Page(name, sheet.image.convert("RGB"), " ".join(sheet.written))
