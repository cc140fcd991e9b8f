"""An image as a viewer shows it: upright, opaque, and RGB with 8 bits a channel."""

from __future__ import annotations

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageStat

MAX_PIXELS, MAX_SIDE = 80_000_000, 65_535
SIZE_LIMITS = f"at most {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} a side"
_LIGHT = 200  # a level that is hard to tell from white


def as_viewed(image: Image.Image) -> Image.Image:
    """An image that is already so is returned itself. One past the limits is refused undecoded."""
    if not isinstance(image, Image.Image):
        raise TypeError(f"image is a {type(image).__name__}; expected a Pillow image")
    width, height = image.size
    if not 0 < width * height <= MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise ValueError(f"the image is {width} x {height}; expected at least one pixel, {SIZE_LIMITS}")
    image.load()  # which turns a TIFF upright, and finds the EXIF of a PNG
    is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    if image.mode == "F" or image.mode.startswith("I"):
        image = _in_8_bits(image)
    if is_turned:
        image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        return _opaque(image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def is_blank(image: Image.Image) -> bool:
    """Whether an RGB image is one colour, to the eye."""
    return all(high - low <= 4 for low, high in ImageStat.Stat(image).extrema)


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
    """On white, or on black where white would hide what is drawn."""
    alpha = image.getchannel("A")
    drawn = ImageStat.Stat(image.convert("L"), alpha)
    is_light = drawn.count[0] > 0 and drawn.mean[0] > _LIGHT
    # A sheet of paper with clear corners is light too, but it fills the image and has dark marks.
    is_ink = drawn.count[0] < image.width * image.height / 2 or drawn.extrema[0][0] > _LIGHT
    ground = Image.new("RGBA", image.size, "black" if is_light and is_ink else "white")
    return Image.alpha_composite(ground, image).convert("RGB")
