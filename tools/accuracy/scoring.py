"""Scores converted pages against their PDFs' text layers, by word F1."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from paddle_fusion import documents
from paddle_fusion.documents.text_layer import f1


def word_f1(texts: Mapping[tuple[str, int], str]) -> dict[str, float]:
    """For each page that has a text layer. A word is a run of letters and digits, in any case."""
    scores = {}
    for (path, number), text in texts.items():
        (page,) = documents.read(path, pages=number)
        if page.text.strip():
            scores[f"{Path(path).stem}, {number}"] = f1(page.text, text)
    return scores
