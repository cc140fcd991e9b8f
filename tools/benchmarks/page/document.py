"""The benchmark's input pages: the first of each PDF given, or else a page of Newton's Opticks."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from reportlab.lib.pagesizes import letter
from reportlab.lib.styles import ParagraphStyle
from reportlab.platypus import Paragraph, SimpleDocTemplate

from paddle_fusion import documents

TEXT = Path(__file__).parents[1] / "opticks.txt"
PARAGRAPHS, PARAGRAPH_WORDS = 5, 105


def write(path: Path) -> Path:
    words, style = (
        TEXT.read_text("utf-8").split(),
        ParagraphStyle("", fontName="Times-Roman", fontSize=12, leading=16, spaceAfter=12),
    )
    starts = range(0, PARAGRAPHS * PARAGRAPH_WORDS, PARAGRAPH_WORDS)
    texts = [" ".join(words[start : start + PARAGRAPH_WORDS]).replace("&", "&amp;") for start in starts]
    SimpleDocTemplate(str(path), pagesize=letter).build([Paragraph(text, style) for text in texts])
    return path


@contextmanager
def pdfs(options: argparse.Namespace) -> Iterator[list[Path]]:
    with tempfile.TemporaryDirectory() as folder:
        yield options.pdf or [write(Path(folder, "opticks.pdf"))]


def first_page(pdf: Path) -> tuple[Image.Image, str]:
    (page,) = documents.read(pdf, pages=1)
    return page.image, page.text
