"""A page of Newton's Opticks that granite-docling reads as 13 tiles."""

from __future__ import annotations

import textwrap
from pathlib import Path

from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from tools.accuracy.pages import TEXT

WIDTH, HEIGHT, MARGIN = 1536, 2048, 110
TYPE_SIZE, LEADING, LINE_LENGTH, PARAGRAPH_WORDS = 30, 44, 82, 105


def write(path: Path) -> str:
    """Returns the page's text."""
    font = ImageFont.truetype(
        font_manager.findfont("DejaVu Serif"), TYPE_SIZE, layout_engine=ImageFont.Layout.BASIC
    )
    words, lines = TEXT.read_text("utf-8").split(), []
    for start in range(0, len(words), PARAGRAPH_WORDS):
        lines += [*textwrap.wrap(" ".join(words[start : start + PARAGRAPH_WORDS]), LINE_LENGTH), ""]
    lines = lines[: (HEIGHT - 2 * MARGIN) // LEADING]
    image = Image.new("RGB", (WIDTH, HEIGHT), "white")
    for number, line in enumerate(lines):
        ImageDraw.Draw(image).text((MARGIN, MARGIN + number * LEADING), line, "black", font)
    image.save(path)
    return " ".join(" ".join(lines).split())
