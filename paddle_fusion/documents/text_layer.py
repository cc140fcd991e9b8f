"""Compares the model's output with a PDF's text layer (its embedded text)."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter

from paddle_fusion.documents.doctags import plain_text

_MUCH_MISSING, _MANY_WORDS = 0.2, 10
_IDEOGRAPHS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # and other scripts with no spaces: each is a word
_NUMBER = r"\d+(?:[.,]\d+)*"


def words(text: str) -> Counter[str]:
    return Counter(re.findall(rf"[{_IDEOGRAPHS}]|[^\W{_IDEOGRAPHS}]+", _normalised(text).lower()))


def overlap(layer: str, text: str) -> tuple[float, float]:
    """Precision and recall, in words."""
    expected, found = words(layer), words(text)
    right = (expected & found).total()
    return right / max(found.total(), 1), right / max(expected.total(), 1)


def f1(layer: str, text: str) -> float:
    precision, recall = overlap(layer, text)
    return 2 * precision * recall / (precision + recall or 1)


def missing_share(layer: str, doctags: str) -> float:
    """Of the layer's words; 0 unless much is missing."""
    share = 1 - overlap(layer, plain_text(doctags))[1]
    return share if share > _MUCH_MISSING and share * words(layer).total() >= _MANY_WORDS else 0


def _missing_numbers(layer: str, doctags: str) -> list[str]:
    """Those that a table has lost, from lines of the layer whose other numbers it has."""
    tables = plain_text(" ".join(re.findall(r"<otsl>.*?</otsl>", doctags, re.DOTALL)))
    in_tables, read = (set(re.findall(_NUMBER, _normalised(x))) for x in (tables, plain_text(doctags)))
    missing = []
    for line in _normalised(layer).splitlines():
        numbers = re.findall(_NUMBER, line)
        if sum(x in in_tables for x in numbers) >= max(2, len(numbers) / 2):
            missing += [x for x in numbers if x not in read]
    return list(dict.fromkeys(missing))


def omission(layer: str, doctags: str) -> str | None:
    """What the reading is known to have lost.

    Missing words prove nothing if a picture may hold them, or if the layer does not match the page.
    """
    if _missing_numbers(layer, doctags):
        return "a table has lost numbers"
    text = plain_text(doctags)
    may_be_whole = re.search("<picture>|<chart>", doctags) or (words(text) and overlap(layer, text)[0] <= 0.5)
    return "much of its text is missing" if missing_share(layer, doctags) and not may_be_whole else None


def differences(layer: str, doctags: str) -> list[str]:
    warnings = []
    if share := missing_share(layer, doctags):
        warnings.append(f"{share:.0%} of the words in its text layer are missing")
    if numbers := _missing_numbers(layer, doctags):
        warnings.append(f"a table lacks numbers that its text layer has: {_listed(numbers)}")
    prose = plain_text(re.sub(r"<formula>.*?</formula>", "", doctags, flags=re.DOTALL))  # LaTeX parts digits
    if overlap(layer, prose)[0] > 0.5:  # or else the layer is only a stamp on a scan
        layer = _normalised(layer)
        known = {
            *re.findall(_NUMBER, layer),
            *re.findall(r"\d+", layer),
            *re.findall(_NUMBER, "".join(layer.split())),
        }
        numbers = [x for x in dict.fromkeys(re.findall(_NUMBER, _normalised(prose))) if x not in known]
        if numbers:
            warnings.append(f"it was read with numbers that its text layer does not have: {_listed(numbers)}")
    return warnings


def _listed(numbers: list[str]) -> str:
    return ", ".join(numbers[:10]) + ", ..." * (len(numbers) > 10)


def _normalised(text: str) -> str:
    """Ligatures as letters, and a fraction or a superscript as digits apart from those before it."""
    return unicodedata.normalize(
        "NFKC", re.sub("([\u00b2\u00b3\u00b9\u00bc-\u00be\u2070-\u2089]+)", r" \1", text)
    )
