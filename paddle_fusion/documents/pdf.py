"""The pages of a PDF, rendered by PDFium, with their text layers."""

from __future__ import annotations

import math
import re
from collections import Counter
from contextlib import ExitStack, closing, suppress
from typing import BinaryIO

import numpy as np
import pypdfium2 as pdfium
from pypdfium2 import internal, raw

from paddle_fusion.documents import ink
from paddle_fusion.documents.page import Page
from paddle_fusion.models.images import MAX_PIXELS, MAX_SIDE, as_viewed

EDGE = 2048  # the longer side of a rendered page, in pixels: what the models scale an image to
_LEGIBLE_SCALE = 2.5  # pixels to a point, about as on a US Letter page
_MAX_CHARACTERS = 100_000  # of a text layer; a model writes far fewer
_ENOUGH_CHARACTERS = 20  # to tell which way up a page is
_STAMP_CHARACTERS = 400  # a shorter layer on a scan may be only a library's stamp
_LAST_LATIN = 0x24F  # PDFium has fonts of its own up to here


class PdfFile:
    """With `legible`, a long page gets as many pixels as its print needs."""

    def __init__(self, file: BinaryIO, password: str | None, legible: bool) -> None:
        self._file, self._password, self._legible = file, password, legible
        with closing(self._open()) as document:
            self._length = len(document)

    def __len__(self) -> int:
        return self._length

    def page(self, number: int) -> Page:
        # PDFium keeps whatever it has parsed until the document closes, so each page opens it anew.
        with ExitStack() as stack:
            document = stack.enter_context(closing(self._open()))
            document.init_forms()  # or filled fields are not drawn
            page = document[number - 1]
            if not document.formenv and _has_field(page):  # it has lost its form, so make it part of the page
                copy = stack.enter_context(closing(pdfium.PdfDocument.new()))
                copy.import_pages(document, [number - 1])  # with what it inherits, which flattening ignores
                raw.FPDFPage_Flatten(copy[0], raw.FLAT_NORMALDISPLAY)
                page = copy[0]
            bitmap = page.render(scale=_scale(page.get_size(), self._legible))
            layer = page.get_textpage()
            count = min(layer.count_chars(), _MAX_CHARACTERS)
            text = re.sub("[\x02\ufffe]", "", layer.get_text_range(0, count)) if count > 0 else ""  # hyphens
            found = Page(number, as_viewed(bitmap.to_pil()).copy(), text.replace("\r\n", "\n"))
            if not (count < _STAMP_CHARACTERS and _is_mostly_images(page)):
                found.turn = _turn(layer, count, page.get_rotation())
            if missing := _undrawn(layer, count, bitmap.get_posconv(page), found):
                found.flaw = (
                    f"its text {missing[:20]!r} is not drawn: the font is neither embedded nor installed"
                )
                found.warnings.append(found.flaw)
            return found

    def _open(self) -> pdfium.PdfDocument:
        try:
            return pdfium.PdfDocument(self._file, self._password)
        except pdfium.PdfiumError as error:
            if self._password:  # it may be meant for the job's other files
                with suppress(pdfium.PdfiumError):
                    return pdfium.PdfDocument(self._file)
            # For a PDF of no pages, the code is that of some earlier error.
            reader, _callback = internal.get_bufreader(self._file)
            if opened := raw.FPDF_LoadCustomDocument(reader, (self._password or "").encode() + b"\0"):
                raw.FPDF_CloseDocument(opened)
                raise ValueError("it is a PDF with no pages") from error
            if error.err_code == raw.FPDF_ERR_PASSWORD:
                cause = "the password is wrong" if self._password else "needs a password"
                raise ValueError(f"it is locked, and {cause}") from error
            raise


def _has_field(page: pdfium.PdfPage) -> bool:
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        raw.FPDFPage_CloseAnnot(annotation)
        if kind == raw.FPDF_ANNOT_WIDGET:
            return True
    return False


def _is_mostly_images(page: pdfium.PdfPage) -> bool:
    boxes = (image.get_bounds() for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    return 2 * area > math.prod(page.get_size())


def _scale(size: tuple[float, float], legible: bool) -> float:
    """Pixels to a point."""
    usual = (EDGE - 0.01) / max(size)  # sizes are rounded up
    if not (legible and ink.is_long(size)):
        return usual
    limits = (MAX_SIDE - 1) / max(size), 0.99 * math.sqrt(MAX_PIXELS / math.prod(size))
    return max(usual, min(_LEGIBLE_SCALE, 0.75 * EDGE / min(size), *limits))


def _turn(layer: pdfium.PdfTextPage, count: int, rotation: int) -> int | None:
    """By the direction in which most of the characters run."""
    sample = [
        i for i in range(0, count, max(1, count // 200)) if chr(raw.FPDFText_GetUnicode(layer, i)).isalnum()
    ]
    turns = Counter(round(raw.FPDFText_GetCharAngle(layer, i) / (math.pi / 2)) * 90 for i in sample)
    return (turns.most_common(1)[0][0] + rotation) % 360 if len(sample) >= _ENOUGH_CHARACTERS else None


def _undrawn(layer: pdfium.PdfTextPage, count: int, places: pdfium.PdfPosConv, page: Page) -> str:
    """The letters of fonts that are not embedded, in whose places the image has nothing."""
    pixels, missing = None, ""
    for index in range(count):
        if (code := raw.FPDFText_GetUnicode(layer, index)) <= _LAST_LATIN or not chr(code).isalnum():
            continue
        text = raw.FPDFText_GetTextObject(layer, index)
        is_hidden = raw.FPDFTextObj_GetTextRenderMode(text) == raw.FPDF_TEXTRENDERMODE_INVISIBLE
        if is_hidden or raw.FPDFFont_GetIsEmbedded(raw.FPDFTextObj_GetFont(text)):
            continue
        pixels = np.asarray(page.image.convert("L")) if pixels is None else pixels
        left, bottom, right, top = layer.get_charbox(index, loose=True)
        (x0, x1), (y0, y1) = map(
            sorted, zip(places.to_bitmap(left, top), places.to_bitmap(right, bottom), strict=True)
        )
        inset = min(x1 - x0, y1 - y0) // 5  # clear of its neighbours, and of a table's rules
        box = pixels[max(y0 + inset, 0) : max(y1 - inset, 0), max(x0 + inset, 0) : max(x1 - inset, 0)]
        if box.size and box.min() == box.max():
            missing += chr(code)
    return missing
