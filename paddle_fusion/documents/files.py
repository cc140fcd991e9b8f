"""Opens PDFs and images, and loads one page at a time. The format is detected from the file's content."""

from __future__ import annotations

import hashlib
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import BinaryIO, Protocol, TypeAlias

from PIL import Image, UnidentifiedImageError

from paddle_fusion.core import checks
from paddle_fusion.documents import ink
from paddle_fusion.documents.images import ImageFile
from paddle_fusion.documents.page import Page
from paddle_fusion.models.images import SIZE_LIMITS

StrPath: TypeAlias = "str | os.PathLike[str]"
Selection: TypeAlias = "str | int | Iterable[int] | None"

STDIN = "-"
MAX_PAGES = 100_000
MAX_PIPED_BYTES = 2**31
BLANK = "it is blank"
_CHUNK = 2**20


class _Pages(Protocol):
    def __len__(self) -> int: ...

    def page(self, number: int) -> Page: ...


def read(path: StrPath, *, pages: Selection = None, password: str | None = None) -> Iterator[Page]:
    """The pages of a PDF or an image, one at a time. What cannot be read raises ValueError, with the reason.

    `pages` is page numbers from 1, or a text such as "1-3,7". A `path` of "-" is the standard input.
    """
    ranges = page_ranges(pages)

    def each_page() -> Iterator[Page]:
        try:
            with open_file(path) as file:
                document = Document(file, password)
                yield from map(document.page, selected(ranges, len(document)))
        except ValueError as error:
            raise ValueError(f"cannot read {os.fspath(path)}: {error}") from error

    return each_page()


class Document:
    """With `legible`, a long page of a PDF is not shrunk to the usual size."""

    def __init__(self, file: BinaryIO, password: str | None = None, legible: bool = True) -> None:
        with _reading():
            file.seek(0)
            start = file.read(1024)
            try:
                self._pages: _Pages = ImageFile(file, start, MAX_PAGES)
            except UnidentifiedImageError as error:
                if b"%PDF-" not in start:
                    raise ValueError("it is no PDF, and no image in a format that Pillow reads") from error
                from paddle_fusion.documents.pdf import PdfFile

                self._pages = PdfFile(file, password, legible)
        if len(self) > MAX_PAGES:
            raise ValueError(f"it has too many pages; expected at most {MAX_PAGES:,}")
        self.is_one_image = isinstance(self._pages, ImageFile) and len(self) == 1

    def __len__(self) -> int:
        return len(self._pages)

    def page(self, number: int) -> Page:
        with _reading():
            page = self._pages.page(number)
        if page.text.strip():  # the text layer shows that even faint marks are print
            marks = ink.Marks.NONE if ink.is_uniform(page.image) else ink.Marks.CLEAR
        else:
            marks = ink.marks_on(page.image)
        page.is_blank = marks is not ink.Marks.CLEAR
        if marks is ink.Marks.NONE:
            page.warnings.append(BLANK)
        elif marks is ink.Marks.FAINT:
            page.warnings.append(ink.TOO_FAINT)
            page.flaw = ink.TOO_FAINT
        return page


def open_file(path: StrPath) -> BinaryIO:
    """A pipe is copied to a temporary file, since a PDF is read from its end."""
    with _reading(), ExitStack() as stack:
        file = sys.stdin.buffer if path == STDIN else stack.enter_context(open(os.fspath(path), "rb"))
        if path == STDIN or not file.seekable():
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            while chunk := pipe.read(_CHUNK):
                if file.tell() + len(chunk) > MAX_PIPED_BYTES:
                    raise ValueError(f"the pipe gives too much; expected at most {MAX_PIPED_BYTES >> 30} GiB")
                file.write(chunk)
            file.flush()
            if path != STDIN:
                pipe.close()
        stack.pop_all()
        return file


def digest(file: BinaryIO) -> str:
    total = hashlib.sha256()
    file.seek(0)
    while chunk := file.read(_CHUNK):
        total.update(chunk)
    return total.hexdigest()


def page_ranges(pages: Selection) -> list[range] | None:
    """None stands for all pages. In a text, "7-" runs to the end."""
    if pages is None:
        return None
    if isinstance(pages, str):
        ranges = []
        for part in re.split(r"[,;]", pages.strip().rstrip(",")):
            found = re.fullmatch(r"\s*(\d{1,9})\s*(?:([-\u2013])\s*(\d{1,9})?)?\s*", part)
            first = int(found[1]) if found else 0
            last = int(found[3] or (MAX_PAGES if found[2] else first)) if found else 0
            if not 1 <= first <= last:
                raise ValueError(f"pages is {pages!r}; expected numbers from 1, and ranges, as in 1-3,7")
            ranges.append(range(first, last + 1))
        return ranges
    numbers = list(pages) if isinstance(pages, Iterable) else [pages]
    for number in numbers:
        checks.integer("a page's number", number, 1)
    return [range(number, number + 1) for number in numbers]


def selected(ranges: list[range] | None, count: int) -> range | list[int]:
    """In the document's order, each once. A range may run past the end, but not start there."""
    if ranges is None:
        return range(1, count + 1)
    if past := [x.start for x in ranges if x.start > count]:
        raise ValueError(f"it has {count} page(s), and so no page {past[0]}")
    return sorted({number for x in ranges for number in range(x.start, min(x.stop, count + 1))})


@contextmanager
def _reading() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # about metadata, and sizes that are refused anyway
        try:
            yield
        except ModuleNotFoundError:
            raise
        except Image.DecompressionBombError as error:
            raise ValueError(f"the image is too large; expected {SIZE_LIMITS}") from error
        except Exception as error:  # decoders raise errors of every class on damaged data
            raise ValueError(
                getattr(error, "strerror", None) or str(error) or type(error).__name__
            ) from error
