"""A test image of two text columns from Newton's Opticks. The tower's error is measured on its first tile."""

from __future__ import annotations

from collections import deque
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

TEXT = Path(__file__).parents[1] / "opticks.txt"
WIDTH, HEIGHT, MARGIN, GUTTER, TYPE_SIZE, FIRST_WORD = 2048, 512, 40, 100, 34, 430


def printed_strip() -> Image.Image:
    words = deque(TEXT.read_text("utf-8").replace("æ", "ae").split()[FIRST_WORD:])
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSerif.ttf")
    # The other engine is in some builds of Pillow only, and makes ligatures.
    font = ImageFont.truetype(path, TYPE_SIZE, layout_engine=ImageFont.Layout.BASIC)
    image = Image.new("L", (WIDTH, HEIGHT), "white")
    for left in (MARGIN, (WIDTH + GUTTER) // 2):
        for top in range(MARGIN, HEIGHT - MARGIN - TYPE_SIZE, TYPE_SIZE * 3 // 2):
            line = words.popleft()
            while font.getlength(f"{line} {words[0]}") <= (WIDTH - GUTTER) // 2 - MARGIN:
                line += f" {words.popleft()}"
            ImageDraw.Draw(image).text((left, top), line, "black", font)
    return image.convert("RGB")
