"""Reads images, PDFs and TIFFs, a page at a time. A file is known by its content, not its name."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from PIL import Image, UnidentifiedImageError

from paddle_fusion.models.images import SIZE_LIMITS, as_viewed

PDF_EDGE = 2048  # the longer side of a rendered page, in pixels: what the models scale an image to


class Page(NamedTuple):
    input: str
    number: int | None  # from 1; None for a file that is one image

    def __str__(self) -> str:
        return self.input if self.number is None else f"{self.input}, page {self.number}"


class Content(NamedTuple):
    image: Image.Image
    text: str = ""  # a PDF's text layer


@contextmanager
def pages_of(name: str) -> Iterator[dict[Page, Callable[[], Content]]]:
    """Each page with the function that decodes it. What cannot be read raises ValueError, with the reason."""
    pages: dict[Page, Callable[[], Content]]
    with ExitStack() as stack:
        with _reading():
            file = stack.enter_context(open(name, "rb"))
            may_be_pdf = b"%PDF-" in file.peek(1024)[:1024]
            try:
                image = Image.open(file)
            except UnidentifiedImageError:
                if not may_be_pdf:
                    raise
                pages = {Page(name, i + 1): partial(_pdf_page, name, i) for i in range(_pdf_length(name))}
            else:
                length = _tiff_length(image) if image.format == "TIFF" else 1
                pages = {Page(name, i + 1): partial(_tiff_page, image, i) for i in range(length)}
                if length == 1:
                    pages = {Page(name, None): partial(_decoded, image)}
                del image  # its pixels go when the caller lets them
        yield pages


@contextmanager
def _reading() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # about metadata, and sizes that are refused anyway
        try:
            yield
        except ModuleNotFoundError:
            raise
        except UnidentifiedImageError as error:
            raise ValueError("it is no PDF, and no image in a format that Pillow reads") from error
        except Image.DecompressionBombError as error:
            raise ValueError(f"the image is too large; expected {SIZE_LIMITS}") from error
        except Exception as error:  # decoders raise errors of every class on damaged data
            raise ValueError(
                getattr(error, "strerror", None) or str(error) or type(error).__name__
            ) from error


@_reading()
def _decoded(image: Image.Image) -> Content:
    return Content(as_viewed(image))


def _tiff_length(image: Image.Image) -> int:
    """Unlike `n_frames`, it counts a damaged page, which then fails alone."""
    for index in count(1):
        try:
            image.seek(index)
        except EOFError:
            break
        except Exception:
            if image.tell() != index:  # nothing says where the next page is
                index += 1
                break
    image.seek(0)
    return index


@_reading()
def _tiff_page(image: Image.Image, index: int) -> Content:
    image.seek(index)
    return Content(as_viewed(image).copy())  # the next page is decoded into the same image


def _pdf_length(name: str) -> int:
    from pypdfium2 import PdfDocument

    with closing(PdfDocument(Path(name).absolute())) as document:
        return len(document)


@_reading()
def _pdf_page(name: str, index: int) -> Content:
    from pypdfium2 import PdfDocument

    # PDFium keeps whatever it has parsed until the document closes, so each page opens it anew.
    with closing(PdfDocument(Path(name).absolute())) as document:
        document.init_forms()  # or filled fields are not drawn
        page = document[index]
        scale = (PDF_EDGE - 0.01) / max(page.get_size())  # sizes are rounded up
        return Content(as_viewed(page.render(scale=scale).to_pil()), page.get_textpage().get_text_range())
