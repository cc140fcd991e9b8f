"""Repairs the DocTags markup that a model generates, so that docling-core's parser drops no content.

An element is `<tag><loc_left><loc_top><loc_right><loc_bottom>text</tag>`, on a page of 500 by 500.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

GRID = 500
BOX = r"<loc_(\d{1,4})><loc_(\d{1,4})><loc_(\d{1,4})><loc_(\d{1,4})>"
CELL = r"<(?:[eflux]cel|ched|rhed|srow)>"
# Stands for a "<" of the page's own, which the parser would take for a tag's. It is a noncharacter.
LESS_THAN = "\ufdd0"

_TEXTS = r"text|title|section_header_level_[1-6]|page_header|page_footer|caption|footnote|formula|code"
_TEXTS += r"|list_item|checkbox_selected|checkbox_unselected"
_LISTS = ("ordered_list", "unordered_list")
_TABLES = ("otsl", "chart")
_HOLDERS = (*_LISTS, *_TABLES, "picture")
# The elements that each may hold, of which the first takes stray text. The page itself holds any.
_MAY_HOLD: dict[str, tuple[str, ...]] = {"": ("text",), **dict.fromkeys(_LISTS, ("list_item",))}
_MAY_HOLD |= dict.fromkeys((*_TABLES, "picture"), ("footnote", "caption"))
_FULL_CELL = r"<(?:fcel|ched|rhed|srow)>"
# The parser would skip these, or Markdown would.
_AS_TEXT = r"paragraph|references?|handwritten_text|smiles|document_index|(?:key|value)_\d+"
_WRAPPERS = r"form|group|inline|key_value_region"  # only what they hold is kept
_IGNORED = r"</?(?:doctag|page_break|(?:rec|link)_\d+)>"
_NAMES = "|".join((_TEXTS, *_HOLDERS, _AS_TEXT, _WRAPPERS))
_ELEMENT = re.compile(rf"<(/?)({_NAMES})>")
# What sets an opening tag apart from the page's own words: a box, a list's item, or the answer's end.
_OPENING = rf"<(?:{_NAMES})>(?:<loc_|$)|<(?:un)?ordered_list>\s*<list_item>"
_INNER = rf"(?:<loc_\d+>)+(?:<_[^<>]+_>)?|{CELL}|<nl>"
# A picture's class, such as <logo>, follows its box.
_PICTURE = r"<(?:picture|chart)>(?:<loc_\d+>)*(?:<(?!caption|footnote|nl|.cel|.hed)[a-z_]+>)?"
_TAG = re.compile(rf"({_PICTURE}|<code><_[^<>]+_>|<(?:{_WRAPPERS})>(?:<loc_\d+>)*|</?(?:{_NAMES})>|{_INNER})")

Box = tuple[int, int, int, int]


def boxes(doctags: str) -> list[Box]:
    return [(int(a), int(b), int(c), int(d)) for a, b, c, d in re.findall(BOX, doctags)]


def with_boxes(doctags: str, change: Callable[[Box], Box]) -> str:
    return re.sub(BOX, lambda x: "".join(f"<loc_{n}>" for n in change(boxes(x[0])[0])), doctags)


def plain_text(doctags: str) -> str:
    """A tag parts words, as cells do."""
    return _TAG.sub(" ", re.sub(_IGNORED, " ", doctags)).replace(LESS_THAN, "<")


def mended(answer: str, layer: str = "") -> str:
    """Each element closed and given once, on its own line, with a sound box. Stray text gets an element.

    Within a text, the tag of a box or a cell is the page's own words if the text `layer` has it.
    """
    answer = re.sub(_IGNORED, "", answer.replace(LESS_THAN, ""))
    answer = re.sub(r"<(?:l|lo|loc|loc_\d*)?$", "", answer)  # cut inside a tag
    page, end = _Page(), 0
    for index, piece in enumerate(_TAG.split(answer)):
        start, end = end, end + len(piece)
        element = _ELEMENT.match(piece)
        if index % 2 == 0 or (
            page.is_words(element, answer[start:]) if element else page.is_in_text() and piece in layer
        ):
            page.add_text(piece.replace("<", LESS_THAN))
        elif not element:
            page.add_inner_tag(piece)
        else:
            page.add_element_tag(element)
    return with_boxes(page.finished(), _sound)


@dataclass
class _Element:
    tag: str  # "" for the page itself
    text: str  # from its opening tag on

    def takes_words(self) -> bool:
        """Whether it is a text, or a table that ends in a full cell."""
        return self.tag not in _MAY_HOLD or bool(re.match(_FULL_CELL, self.text[self.text.rfind("<") :]))


class _Page:
    def __init__(self) -> None:
        self._open = [_Element("", "")]
        self._seen: set[str] = set()
        self._renamed: set[str] = set()  # the open wrappers, and the elements that are open as "text"

    def is_in_text(self) -> bool:
        """Whether a text is open, and past its box."""
        inner = self._open[-1]
        return inner.tag not in _MAY_HOLD and inner.text != f"<{inner.tag}>"

    def is_words(self, tag: re.Match[str], rest: str) -> bool:
        """Whether the page itself says this tag, as one about HTML may. `rest` is the answer from it on."""
        inner, name = self._open[-1], tag[2]
        if not inner.takes_words():
            return False
        if not tag[1]:
            return not re.match(_OPENING, rest)
        if name not in self._renamed and all(x.tag != name for x in self._open):
            return True
        is_paired = inner.text.count(f"{LESS_THAN}{name}>") > inner.text.count(f"{LESS_THAN}/{name}>")
        return is_paired and tag[0] in rest[tag.end() :].partition("<loc_")[0]  # a later one closes it

    def add_element_tag(self, tag: re.Match[str]) -> None:
        is_end, name, text = tag[1], tag[2], tag.string
        if re.fullmatch(f"{_AS_TEXT}|{_WRAPPERS}", name):
            self._renamed = self._renamed - {name} if is_end else self._renamed | {name}
            if re.fullmatch(_WRAPPERS, name):
                return
            name, text = "text", ""
        if is_end:
            self.close_through(name)
        else:
            self.open(name, text)

    def open(self, tag: str, text: str = "") -> None:
        while self._open[-1].tag and tag not in _MAY_HOLD.get(self._open[-1].tag, ()):
            self._close()
        if tag == "list_item" and not self._open[-1].tag:
            self.open("unordered_list")
        self._open.append(_Element(tag, text or f"<{tag}>"))

    def add_text(self, text: str) -> None:
        holder = self._open[-1]
        if text.strip() and holder.tag in _MAY_HOLD:
            if holder.tag in _TABLES and not holder.takes_words():
                text = f"<fcel>{text}"
            elif holder.tag not in _TABLES:
                self.open(_MAY_HOLD[holder.tag][0])
        if text.strip() or holder.takes_words():
            self._open[-1].text += text

    def add_inner_tag(self, tag: str) -> None:
        """A box, or a table's cell or row."""
        if not tag.startswith("<loc_") and self._open[-1].tag not in _TABLES:
            return self.add_text(" ")
        if tag.startswith("<loc_") and re.search(CELL, self._open[-1].text):  # a cell's box is not kept
            return
        if self._open[-1].tag in ("", *_LISTS):
            self.open(_MAY_HOLD[self._open[-1].tag][0])
        if tag != "<nl>" or _has_open_row(self._open[-1].text):  # an empty row would hide the later ones
            self._open[-1].text += tag

    def close_through(self, tag: str) -> None:
        while any(x.tag == tag for x in self._open):
            self._close()

    def finished(self) -> str:
        while self._open[-1].tag:
            self._close(is_cut=True)
        return self._open[0].text

    def _close(self, is_cut: bool = False) -> None:
        element = self._open.pop()
        tag, text = element.tag, element.text
        if tag in ("picture", "chart") and not re.match(f"<{tag}>{BOX}", text):  # the parser would drop it
            text = text.replace(f"<{tag}>", f"<{tag}><loc_0><loc_0><loc_{GRID}><loc_{GRID}>", 1)
        if tag == "caption" and self._open[-1].tag:  # the parser takes one caption, of one line
            tag = "footnote" if "<caption>" in self._open[-1].text else tag
            text = text.replace("caption", tag, 1).replace("\n", " ")
        is_repeat = any(x.startswith(text) for x in self._seen) if is_cut else text in self._seen
        self._seen.add(text)
        if tag in _TABLES:
            text = _rectangular(text)
        if not (is_repeat and boxes(text)) and (plain_text(text).strip() or tag in ("picture", "chart")):
            self._open[-1].text += f"{text}</{tag}>" + "\n" * (len(self._open) == 1)


def _rectangular(table: str) -> str:
    """The parser fails on a short row, and takes the tag after a full cell with no text for its text."""
    table = re.sub(rf"{_FULL_CELL}\s*(?=<|$)", "<ecel>", table) + "<nl>" * _has_open_row(table)
    *rows, end = table.split("<nl>")
    widths = [len(re.findall(CELL, row)) for row in rows]
    widest = max(widths, default=0)
    return "".join(f"{row}{'<ecel>' * (widest - n)}<nl>" for row, n in zip(rows, widths, strict=True)) + end


def _has_open_row(table: str) -> bool:
    return bool(re.search(CELL, table.rpartition("<nl>")[2]))


def _sound(box: Box) -> Box:
    """On the page, with its corners in order and some area."""
    (left, right), (top, bottom) = (sorted(min(x, GRID - 1) for x in box[axis::2]) for axis in (0, 1))
    return left, top, max(right, left + 1), max(bottom, top + 1)
