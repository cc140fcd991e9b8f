"""How far a reading is from a page's text."""

from __future__ import annotations

import re
from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein


def plain_text(doctags: str) -> str:
    """Without granite-docling's tags, and with one space between words. A tag parts words, as cells do."""
    return " ".join(re.sub(r"<[^<>\s]+>", " ", doctags).split())


def error_rate(texts: Sequence[str], readings: Sequence[str]) -> float:
    """Characters inserted, dropped or changed, for each hundred in all of `texts`."""
    pairs = zip(texts, readings, strict=True)
    edits = sum(Levenshtein.distance(text, plain_text(reading)) for text, reading in pairs)
    return 100 * edits / sum(map(len, texts))
