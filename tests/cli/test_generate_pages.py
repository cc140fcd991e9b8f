"""How `generate` reads files."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageDraw

from paddle_fusion.cli.generate.pages import pages_of
from paddle_fusion.models.images import is_blank

DEEP = np.array([[0, 0x8000, 0xFFFF]], "uint16")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "no_suffix"


def read(path):
    with pages_of(str(path)) as pages:
        return [decode().image for decode in pages.values()]


def greys(path):
    (image,) = read(path)
    assert image.mode == "RGB"
    return np.asarray(image)[0, :, 1].tolist()


@pytest.mark.parametrize("format", ["PNG", "PPM", "TIFF"])
def test_16_bits_are_scaled(path, format):
    Image.fromarray(DEEP).save(path, format)
    assert greys(path) == [0, 128, 255]


def test_a_16_bit_png_may_have_a_clear_level(path):
    Image.fromarray(DEEP).save(path, "PNG", transparency=0x8000)
    assert greys(path) == [0, 255, 255]


def test_a_16_bit_tiff_in_which_white_is_zero(path):
    Image.fromarray(DEEP).save(path, "TIFF")
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    path.write_bytes(path.read_bytes().replace(black_is_zero, white_is_zero))
    assert greys(path) == [255, 127, 0]


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_pixels_with_no_fixed_white_are_refused(path, dtype):
    Image.fromarray(DEEP.astype(dtype)).save(path, "TIFF")
    with pytest.raises(ValueError, match="no fixed white"):
        read(path)


@pytest.mark.parametrize(("mode", "format"), [("P", "GIF"), ("CMYK", "TIFF"), ("1", "TIFF"), ("LA", "PNG")])
def test_other_modes_become_rgb(path, mode, format):
    Image.fromarray(np.array([[0, 255]], "uint8")).convert(mode).save(path, format)
    assert greys(path) == [0, 255]


@pytest.mark.parametrize(("format", "mode"), [("JPEG", "RGB"), ("TIFF", "RGB"), ("PNG", "I;16")])
def test_exif_turns_an_image_once(path, format, mode):
    sideways = Image.Exif()
    sideways[0x0112] = 6
    Image.new(mode, (8, 2)).save(path, format, exif=sideways)
    assert read(path)[0].size == (2, 8)


@pytest.mark.parametrize(("ink", "ground"), [("black", 255), ("red", 255), ("white", 0), ("#e0e0e0", 0)])
def test_text_on_a_clear_ground_can_be_seen(path, ink, ground):
    image = Image.new("RGBA", (60, 20))
    ImageDraw.Draw(image).text((5, 5), "Hello", ink)
    image.save(path, "PNG")
    assert greys(path)[0] == ground and not is_blank(read(path)[0])


def test_paper_with_clear_corners_stays_on_white(path):
    image = Image.new("RGBA", (60, 40))
    ImageDraw.Draw(image).rounded_rectangle((0, 0, 59, 39), 8, "white")
    ImageDraw.Draw(image).text((9, 9), "Hello", "black")
    image.save(path, "PNG")
    assert set(greys(path)) == {255}


@pytest.mark.parametrize("size", [(9000, 9000), (60000, 60000), (70000, 1)])
def test_too_many_pixels_are_refused_from_the_header(path, size):
    Image.new("L", (1, 1)).save(path, "PNG")
    png = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", *size) + png[24:29]
    path.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(ValueError, match="at most 80,000,000 pixels, and 65,535 a side"):
        read(path)


@pytest.mark.parametrize("format", ["PDF", "TIFF"])
def test_pages_come_in_order(path, format):
    first, *rest = (Image.new("RGB", (20, 30), (grey,) * 3) for grey in (0, 128, 255))
    first.save(path, format, save_all=True, append_images=rest)
    assert [page.getpixel((9, 9))[0] for page in read(path)] == pytest.approx([0, 128, 255], abs=2)


@pytest.mark.parametrize(
    ("size", "dpi", "rendered"), [((20, 10), 0.01, (2048, 1024)), ((1, 9000), 72, (1, 2048))]
)
def test_a_pdf_page_of_any_size_is_rendered_at_one(path, size, dpi, rendered):
    Image.new("RGB", size).save(path, "PDF", resolution=dpi)
    assert read(path)[0].size == rendered
