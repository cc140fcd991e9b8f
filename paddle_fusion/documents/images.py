"""Loads the pages of an image file. Only a TIFF has several."""

from __future__ import annotations

import io
from itertools import count
from typing import BinaryIO

from PIL import ExifTags, Image

from paddle_fusion.documents.page import Page
from paddle_fusion.models.images import as_viewed, check_size, orientation_of

_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_MAX_STRETCH = 8  # past it, a resolution is a mistake and not a fax's


class ImageFile:
    def __init__(self, file: BinaryIO, start: bytes, max_pages: int) -> None:
        if start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS and b"avif" not in start[:32]:
            _register_heif()
        self._file = file
        image = Image.open(file)
        self._frames = _tiff_pages(file, image, max_pages) if image.format == "TIFF" else [image.tell()]
        self._tiff = image if len(self._frames) > 1 else None  # which remembers where its pages lie

    def __len__(self) -> int:
        return len(self._frames)

    def page(self, number: int) -> Page:
        image = self._tiff or Image.open(self._file)
        image.seek(self._frames[number - 1])
        check_size(*image.size)
        across, down = image.info.get("dpi", (1, 1))
        if orientation_of(image) > 4:  # a quarter turn
            across, down = down, across
        viewed = _with_square_pixels(as_viewed(_in_srgb(image)), float(across), float(down))
        page = Page(number, viewed.copy() if viewed is image else viewed)  # which needs the file no more
        # A TIFF's frames are pages, an MPO's are previews of one photograph, and a PSD's are its layers.
        if image.format not in ("TIFF", "MPO", "PSD") and getattr(image, "is_animated", False):
            page.flaw = "only its first frame is read"
            page.warnings.append(page.flaw)
        return page


def _register_heif() -> None:
    try:
        from pillow_heif import register_heif_opener
    except ModuleNotFoundError as error:
        raise ValueError("it is a HEIF image; to read those, run: pip install pillow-heif") from error
    register_heif_opener()


def _tiff_pages(file: BinaryIO, image: Image.Image, limit: int) -> list[int]:
    """The frames that are no thumbnails. A damaged one is counted, and fails alone."""
    frames, linked = [], 0
    for index in count():
        try:
            image.seek(index)
            tags = image.getexif()
            if not (
                tags.get(ExifTags.Base.NewSubfileType, 0) & 1 or tags.get(ExifTags.Base.SubfileType) == 2
            ):
                frames.append(index)
        except EOFError:
            break
        except Exception:
            frames.append(index)
            # Some releases of Pillow stay on a damaged frame. Others go back, but can count past it.
            if image.tell() != index and (linked := linked or _linked_frames(file)) <= index:
                break  # nothing says where the next page is
        if len(frames) > limit:
            break
    return frames or [0]


def _linked_frames(file: BinaryIO) -> int:
    """0 if their chain is broken."""
    try:
        return getattr(Image.open(file), "n_frames", 0)
    except Exception:
        return 0


def _in_srgb(image: Image.Image) -> Image.Image:
    """Like a viewer, it ignores a profile that is damaged, or meant for other channels."""
    from PIL import ImageCms

    stored = image.info.get("icc_profile")
    if not stored or image.mode not in ("RGB", "RGBA", "CMYK", "P", "L"):
        return image
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(stored))
        if "sRGB" in (profile.profile.profile_description or ""):
            return image
        image.load()
        source = image.convert("RGBA") if image.mode == "P" or image.has_transparency_data else image
        mode = "RGBA" if source.mode == "RGBA" else "RGB"
        converted = ImageCms.profileToProfile(
            source, profile, ImageCms.createProfile("sRGB"), outputMode=mode
        )
    except (OSError, ImageCms.PyCMSError):
        return image
    assert converted is not None
    converted.getexif()[ExifTags.Base.Orientation] = orientation_of(image)
    return converted


def _with_square_pixels(image: Image.Image, across: float, down: float) -> Image.Image:
    """A fax has about twice as many dots to the inch across as down."""
    if not (across > 0 and down > 0 and 1.1 < max(across / down, down / across) <= _MAX_STRETCH):
        return image
    size = round(image.width * max(1, down / across)), round(image.height * max(1, across / down))
    check_size(*size)
    return image.resize(size, Image.Resampling.LANCZOS)
