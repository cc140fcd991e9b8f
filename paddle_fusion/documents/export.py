"""Writes converted pages in each output format with docling-core, escaping text that looks like markup."""

from __future__ import annotations

import json
import re
from collections.abc import Callable

from docling_core.types.doc import (
    CodeItem,
    ContentLayer,
    DocItemLabel,
    DoclingDocument,
    FormulaItem,
    ListItem,
)
from docling_core.types.doc.document import DocTagsDocument
from PIL import Image

from paddle_fusion.documents.doctags import GRID, LESS_THAN, plain_text
from paddle_fusion.documents.page import Reading

Rewrite = Callable[[str], str]

_LAYERS = {ContentLayer.BODY, ContentLayer.FURNITURE}  # the second is headers and footers
_CHECKBOXES = {DocItemLabel.CHECKBOX_SELECTED: "☑ ", DocItemLabel.CHECKBOX_UNSELECTED: "☐ "}
# What Markdown would take for markup, anywhere and at the start of a line. docling-core escapes <, > and &.
_INLINE_MARKUP = r"[\\`*_~$]|\](?=[(\[:])|(?<!\S)#(?=#*$)"
_LINE_MARKUP = r"(?m)^(#|[-+](?=\s|$)|[-=:](?=[-=:| \t]*$)|\|)"
_NUMBERED_LINE = r"(?m)^(\d+)([.)])(?=\s|$)"
_LETTER_MARKER = r"\(?([a-z]|[ivx]+|[IVX]+)[.)]\s|\(?[A-Z]\)\s|\(\d+\)\s"
_BODY = re.compile(r"(.*?<body>\n<div class=.page.>\n)(.*)(</div>\n</body>.*)", re.DOTALL)


class Exporter:
    """One document's output, as the text that each page adds to it and then its end."""

    def __init__(self, to: str, name: str) -> None:
        self._to, self._name = to, name
        self._has_begun = False
        self._pages: list[tuple[int, Reading]] = []  # for JSON, which is one object

    def add(self, number: int, reading: Reading) -> str:
        """A page that docling-core cannot parse is given as plain text, and `reading` gets an error."""
        try:
            text = self._page(reading) if reading.doctags else ""
        except Exception as error:  # the parser has no class of its own
            reading.error = reading.error or f"its layout is lost: docling-core failed with {error!r:.200}"
            reading.doctags = f"<text>{plain_text(reading.doctags).replace('<', LESS_THAN)}</text>"
            text = self._page(reading)
        if self._to == "json":
            self._pages.append((number, reading))
            return ""
        if self._to == "html":
            text = ("" if self._has_begun else self._html(Reading())[0]) + text
        elif self._to == "doctags":
            text = ("<page_break>\n" if self._has_begun else "<doctag>") + text
        elif text.strip():
            text = "\n" * self._has_begun + text + "\n"
        else:
            return ""
        self._has_begun = True
        return text

    def end(self) -> str:
        if self._to == "json":
            return json.dumps(self._json(), ensure_ascii=False) + "\n"
        return (
            self._html(Reading())[2] + "\n" if self._to == "html" else "</doctag>\n" * (self._to == "doctags")
        )

    def _page(self, reading: Reading) -> str:
        if self._to == "doctags":
            return reading.doctags.replace(LESS_THAN, "<")
        if self._to == "html":
            return self._html(reading)[1]
        if self._to in ("text", "json"):
            return self._parsed([reading]).export_to_text(included_content_layers=_LAYERS)
        document = self._parsed([reading], _markdown_text, _markdown_cell, _markdown_formula)
        return document.export_to_markdown(
            included_content_layers=_LAYERS, include_annotations=False, compact_tables=True
        )

    def _html(self, reading: Reading) -> tuple[str, ...]:
        """The head, the page, and the end."""
        document = self._parsed([reading], formula=_safe_formula)
        for item in document.texts:
            item.text = _CHECKBOXES.get(item.label, "") + item.text
        parts = _BODY.fullmatch(document.export_to_html(included_content_layers=_LAYERS))
        assert parts, "docling-core's HTML has another form"
        return parts.groups()

    def _json(self) -> dict[str, object]:
        document = self._parsed([reading for _, reading in self._pages])
        for item in (*document.texts, *document.tables, *document.pictures):
            for place in item.prov:
                place.page_no, reading = self._pages[place.page_no - 1]
                width, height = reading.size
                place.bbox = place.bbox.resize_by_scale(width / GRID, height / GRID)
        for page, (number, reading) in zip(document.pages.values(), self._pages, strict=True):
            page.page_no = number
            page.size.width, page.size.height = reading.size
        document.pages = {page.page_no: page for page in document.pages.values()}
        return document.export_to_dict()

    def _parsed(
        self, readings: list[Reading], text: Rewrite = str, cell: Rewrite = str, formula: Rewrite = str
    ) -> DoclingDocument:
        """The last three rewrite what such elements hold. The document keeps no pixels."""
        blank = Image.new("1", (GRID, GRID))  # the parser scales boxes by an image
        tags = DocTagsDocument.from_doctags_and_image_pairs(
            [x.doctags for x in readings], [blank] * len(readings)
        )
        document = DoclingDocument.load_from_doctags(tags, self._name)
        for holder in (*document.pages.values(), *document.pictures):
            holder.image = None  # type: ignore[attr-defined]
        for item in document.texts:
            item.orig = item.text = item.text.replace(LESS_THAN, "<")
        for group in document.groups:
            _number([child.resolve(document) for child in group.children])
        for item in document.texts:
            rewrite = (
                formula if isinstance(item, FormulaItem) else str if isinstance(item, CodeItem) else text
            )
            item.text = rewrite(item.text)
        tables = [table.data for table in document.tables]
        for picture in document.pictures:
            if picture.meta and picture.meta.tabular_chart:
                tables.append(picture.meta.tabular_chart.chart_data)
            if picture.meta and self._to != "json":  # its class would be printed like the page's own words
                picture.meta.classification = None
        for own in (own for table in tables for own in table.table_cells):
            own.text = cell(own.text.replace(LESS_THAN, "<"))
        return document


def _number(items: list[ListItem]) -> None:
    """An ordered list's item is marked with its own number, or else with the next. "a)" is only text."""
    number = 0
    if any(re.match(_LETTER_MARKER, x.text) for x in items):
        for item in items:
            item.enumerated, item.marker = False, ""
    for item in (x for x in items if x.enumerated):
        own = re.match(r"([0-9]{1,9})[.)]\s+", item.text)
        number = int(own[1]) if own else number + 1
        item.marker, item.text = f"{number}.", item.text[own.end() if own else 0 :]
        for place in item.prov:
            place.charspan = (0, len(item.text))


def _markdown_text(text: str) -> str:
    text = "\n".join(line.strip() for line in text.splitlines())  # an indented line would be code
    text = re.sub(_LINE_MARKUP, r"\\\1", re.sub(_INLINE_MARKUP, r"\\\g<0>", text))
    return re.sub(_NUMBERED_LINE, r"\1\\\2", text)


def _markdown_cell(text: str) -> str:
    """In a table docling-core escapes only the bars."""
    return re.sub(rf"{_INLINE_MARKUP}|[<&]", r"\\\g<0>", text)


def _safe_formula(latex: str) -> str:
    """The same LaTeX on one line, with no link or style. In HTML docling-core escapes the rest."""
    latex = re.sub(r"\\(href|url|style|class)\b", r"\\mathrm", " ".join(latex.split()))
    return re.sub(r"(\\.)|\$", lambda x: x[1] or r"\$", latex)


def _markdown_formula(latex: str) -> str:
    """Spaces keep it from being HTML or a link where it is not rendered, and from running into its end."""
    return re.sub(r"<(?! )|\](?=\()|[\\$]$", r"\g<0> ", _safe_formula(latex))
