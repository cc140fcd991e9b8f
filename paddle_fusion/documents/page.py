"""Data classes for an input page (`Page`) and the model's result for it (`Reading`)."""

from __future__ import annotations

from dataclasses import dataclass, field

from PIL import Image


@dataclass
class Page:
    """`image` is RGB, as a viewer shows it. `text` is a PDF's text layer, or ""."""

    number: int  # from 1
    image: Image.Image
    text: str = ""
    warnings: list[str] = field(default_factory=list)
    is_blank: bool = False  # it shows nothing that the model can be trusted to read
    flaw: str | None = None  # the warning that says what the image lacks, if it is known to lack something
    # Degrees anticlockwise that set the text layer upright. None for a scan: no layer, or only a stamp.
    turn: int | None = None


@dataclass
class Reading:
    doctags: str = ""  # the page's elements, each closed
    size: tuple[int, int] = (1, 1)  # of the upright image
    warnings: list[str] = field(default_factory=list)
    error: str | None = None  # why it is incomplete
