"""Converts an image to what a viewer would display: upright, opaque, 8-bit RGB."""

from __future__ import annotations

import numpy as np
from PIL import ExifTags, Image, ImageOps

MAX_PIXELS, MAX_SIDE = 80_000_000, 65_535
SIZE_LIMITS = f"at most {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} a side"
_LIGHT, _DARK = 200, 55  # levels that are hard to tell from white, and from black
# By EXIF's orientation, from 2.
_TURN_NAMES = "FLIP_LEFT_RIGHT ROTATE_180 FLIP_TOP_BOTTOM TRANSPOSE ROTATE_270 TRANSVERSE ROTATE_90"
_TURNS = {number: Image.Transpose[name] for number, name in enumerate(_TURN_NAMES.split(), 2)}


def as_viewed(image: Image.Image) -> Image.Image:
    """An image that is already so is returned itself. One past the limits is refused undecoded."""
    if not isinstance(image, Image.Image):
        raise TypeError(f"image is a {type(image).__name__}; expected a Pillow image")
    check_size(*image.size)
    image.load()  # which turns a TIFF upright, and finds the EXIF of a PNG
    turn = _TURNS.get(orientation_of(image))
    if image.mode == "F" or image.mode.startswith("I"):
        image = _in_8_bits(image)
    if image.has_transparency_data:
        image = _opaque(image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    if turn is not None:  # `exif_transpose` would write the other tags again, and fail on a mistyped one
        image = image.transpose(turn)
        image.info = {}
    return image


def check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise ValueError(f"the image is {width} x {height}; expected at least one pixel, {SIZE_LIMITS}")


def orientation_of(image: Image.Image) -> int:
    """EXIF's number, of which 1 is upright."""
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return orientation if orientation in _TURNS else 1


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip deep grey to white."""
    # Pillow widens a PGM's samples to 32 bits, with white at 65535.
    if not (image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")):
        kind = "floating-point numbers" if image.mode == "F" else "signed or 32-bit integers"
        raise ValueError(f"the pixels are {kind}, with no fixed white; expected 8 or 16 unsigned bits")
    tags, samples = getattr(image, "tag_v2", {}), np.asarray(image)
    bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    grey = Image.fromarray((samples >> (bits - 8)).astype("uint8"))
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # white is zero
        grey = ImageOps.invert(grey)
    grey.info = dict(image.info)
    if (clear := grey.info.pop("transparency", None)) is not None:
        grey.putalpha(Image.fromarray(samples != clear))
    return grey


def _opaque(image: Image.Image) -> Image.Image:
    """On white; on black where white would hide some of what is drawn; on grey where both would."""
    levels = np.array(image.convert("L").histogram(image.getchannel("A")))
    drawn, light, dark = levels.sum(), levels[_LIGHT + 1 :].sum(), levels[:_DARK].sum()
    # A sheet of paper with clear corners is light too, but it fills the image and has dark marks.
    is_paper = drawn >= image.width * image.height / 2 and light < drawn
    colour = "white" if is_paper or light <= drawn / 50 else "black" if dark <= drawn / 50 else "grey"
    ground = Image.new("RGBA", image.size, colour)
    return Image.alpha_composite(ground, image).convert("RGB")
