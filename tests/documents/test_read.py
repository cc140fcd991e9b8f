"""`documents.read`: a page is the picture that a viewer shows, or an error that names the cause."""

import io
import os
import struct
import sys
import zlib

import numpy as np
import pypdfium2 as pdfium
import pytest
from PIL import Image, ImageCms, ImageDraw, ImageFilter, ImageOps, TiffImagePlugin
from reportlab.pdfbase import cidfonts, pdfmetrics
from reportlab.pdfgen.canvas import Canvas

from paddle_fusion import documents
from paddle_fusion.documents import ink
from paddle_fusion.documents.ink import TOO_FAINT, Marks, marks_on
from tests.documents.samples import LINE, faded_scan, text_pdf

DEEP = np.array([[0, 0x8000, 0xFFFF]], "uint16")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "no_suffix"


def read(path):
    return [page.image for page in documents.read(path)]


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
    assert greys(path)[0] == ground and marks_on(read(path)[0]) is Marks.CLEAR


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
    ("size", "dpi", "rendered"), [((20, 10), 0.01, (2048, 1024)), ((3, 4), 72, (1536, 2048))]
)
def test_a_pdf_page_of_any_size_is_rendered_at_one(path, size, dpi, rendered):
    Image.new("RGB", size).save(path, "PDF", resolution=dpi)
    assert read(path)[0].size == rendered


@pytest.mark.parametrize("pages", ["2-3,5", " 5, 2 - 3,3,", "2\u20133;5-", [5, 2, 3], "2-3,5-99"])
def test_pages_are_chosen_as_people_type_them(path, pages):
    found = documents.read(text_pdf(path, "abcde"), pages=pages)
    assert [(x.number, x.text.strip(), x.warnings) for x in found] == [
        (2, "b", []),
        (3, "c", []),
        (5, "e", []),
    ]


@pytest.mark.parametrize("pages", ["", "0", "3-2", "a", "1,,2", [0], "6"])
def test_pages_that_do_not_exist_are_named(path, pages):
    with pytest.raises(ValueError, match="page"):
        list(documents.read(text_pdf(path, "abcde"), pages=pages))


@pytest.mark.parametrize("turn", [0, 90, 180, 270])
@pytest.mark.parametrize("rotation", [0, 90])
def test_the_text_layer_says_which_way_is_up(path, tmp_path, turn, rotation):
    document = pdfium.PdfDocument(text_pdf(path, size=(400, 400), turn=turn))
    document[0].set_rotation(rotation)
    document.save(tmp_path / "turned")
    (page,) = documents.read(tmp_path / "turned")
    left, top, right, bottom = ImageOps.invert(page.image.rotate(page.turn)).getbbox()
    assert left < 200 and top < 400 and right - left > 10 * (bottom - top)


@pytest.mark.parametrize("imported", [False, True])
def test_field_113_a_filled_form(path, tmp_path, imported):
    canvas = Canvas(str(path), (300, 100))
    canvas.acroForm.textfield("Ada", x=20, y=20, borderWidth=0, fillColor=None)
    canvas.showPage()
    canvas.save()
    if imported:
        (document := pdfium.PdfDocument.new()).import_pages(pdfium.PdfDocument(path))
        document.save(path := tmp_path / "imported")
    assert (np.asarray(read(path)[0].convert("L")) < 60).sum() > 500


def test_field_114_text_is_drawn_or_named(path):
    pdfmetrics.registerFont(cidfonts.UnicodeCIDFont("STSong-Light"))
    canvas = Canvas(str(path), (300, 100))
    canvas.setFont("STSong-Light", 20)
    canvas.drawString(20, 40, "中文文本")
    canvas.save()
    (page,) = documents.read(path)
    assert page.is_blank == any("'中文文本' is not drawn" in x for x in page.warnings) == bool(page.flaw)


def test_field_115_a_receipt_keeps_its_type_legible_and_is_cut_between_lines(path):
    (image,) = read(text_pdf(path, ["\n".join(["Bread, two loaves 2.50"] * 540)], size=(226, 6000)))
    assert image.size == (565, 15000)
    boxes, darkest = ink.pieces(image, ink.piece_count(image.size)), np.asarray(image).min((1, 2))
    assert [x[1] for x in boxes] == [0, *(x[3] for x in boxes[:-1])] and boxes[-1][3] == image.height
    assert all(bottom - top < 2400 and darkest[top] == 255 for _, top, _, bottom in boxes)


@pytest.mark.parametrize("orientation", [1, 6])
def test_field_116_a_fax_has_square_pixels(path, orientation):
    Image.new("1", (204, 98)).save(path, "TIFF", dpi=(204, 98), tiffinfo={274: orientation})
    assert read(path)[0].size == (204, 204)


@pytest.mark.parametrize("thumbnail_first", [False, True])
def test_field_117_a_thumbnail_is_no_page(path, thumbnail_first):
    with TiffImagePlugin.AppendingTiffWriter(path, True) as file:
        for side, kind in [(64, 0), (8, 1)][:: -1 if thumbnail_first else 1]:
            Image.new("L", (side, side)).save(file, "TIFF", tiffinfo={254: kind})
            file.newFrame()
    assert [x.size for x in read(path)] == [(64, 64)]


def test_field_118_a_mistyped_exif_tag(path):
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack(
        "<HHI4s", 282, 2, 4, b"abc"
    )  # a text for a number
    Image.new("RGB", (8, 2)).save(path, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + tags + bytes(4))
    assert read(path)[0].size == (2, 8)


@pytest.mark.parametrize("other", ["red", "black"])
def test_field_119_every_line_on_a_clear_ground_can_be_seen(path, other):
    image = Image.new("RGBA", (30, 30))
    ImageDraw.Draw(image).line((0, 5, 9, 5), "white")
    ImageDraw.Draw(image).line((0, 9, 29, 9), other)
    image.save(path, "PNG")
    ground, *lines = np.asarray(read(path)[0], int)[[0, 5, 9], 0]
    assert all(abs(line - ground).max() > 100 for line in lines)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_field_119_a_colour_profile_is_applied(path, mode):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    renamed = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    (sideways := Image.Exif())[274] = 6
    Image.new("RGB", (4, 2), "red").convert(mode).save(path, "PNG", icc_profile=renamed, exif=sideways)
    (image,) = read(path)
    assert image.size == (2, 4) and image.getpixel((0, 0)) == pytest.approx((0, 0, 255), abs=3)


@pytest.mark.parametrize(
    ("text", "level", "blank"),
    [("", 0, True), ("7", 40, False), (LINE, 40, False), (LINE, 160, False), (LINE, 178, False)],
)
def test_field_120_an_empty_sheet_has_grain_and_print_from_its_back(path, text, level, blank):
    sheet = Image.new("L", (1000, 1400), 228)
    ImageDraw.Draw(sheet).multiline_text((90, 90), f"{LINE}\n" * 30, 205, font_size=28)
    sheet = ImageOps.mirror(sheet).filter(ImageFilter.GaussianBlur(1.5))
    ImageDraw.Draw(sheet).text((90, 1250), text, level, font_size=24)
    grain = np.random.default_rng(0).normal(0, 7, (1400, 1000)) - np.linspace(0, 25, 1000)
    Image.fromarray((np.asarray(sheet) + grain).clip(0, 255).astype("uint8")).save(path, "JPEG")
    (page,) = documents.read(path)
    assert page.is_blank == blank == (page.warnings == ["it is blank"])


@pytest.mark.parametrize(("text", "level"), [("", 0), ("1", 0), ("1", 220)])
def test_field_120_specks_on_a_clean_scan_are_no_print(text, level):
    sheet = Image.new("RGB", (1000, 1400), "white")
    for corner in (100, 400, 700):
        ImageDraw.Draw(sheet).rectangle((corner, corner, corner + 1, corner + 1), "black")
    ImageDraw.Draw(sheet).text((500, 1300), text, (level,) * 3, font_size=12)
    assert marks_on(sheet) is (Marks.CLEAR if text else Marks.NONE)


@pytest.mark.parametrize("turn", [0, 90])
@pytest.mark.parametrize(
    ("text", "depth", "grain"),
    [(f"{LINE}\n" * 40, 20, 0), (f"{LINE}\n" * 40, 28, 7), (LINE, 15, 2), ("Received", 30, 5)],
    ids=["clean", "grainy", "one line", "one word"],
)
def test_faded_print_is_not_taken_for_blank(path, text, depth, grain, turn):
    faded_scan(text, depth, grain).rotate(turn, expand=True).save(path, "JPEG")
    (page,) = documents.read(path)
    assert page.warnings == [TOO_FAINT] == [page.flaw]


@pytest.mark.parametrize("slant", [0, 20])
def test_a_crease_is_no_print(slant):
    sheet = faded_scan("", 0, 2)
    for ends in ([(0, 700), (1000, 700 + slant)], [(500, 0), (500 + slant, 1400)]):
        ImageDraw.Draw(sheet).line(ends, (218,) * 3, 2)
    assert marks_on(sheet) is Marks.NONE


def test_field_121_a_piped_pdf(path, monkeypatch):
    content = text_pdf(path).read_bytes()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert [x.text for x in documents.read("-")] == [LINE]
    if sys.platform == "linux":
        reader, writer = os.pipe()
        os.write(writer, content)
        os.close(writer)
        assert [x.text for x in documents.read(f"/dev/fd/{reader}")] == [LINE]
        os.close(reader)


def test_field_121_a_locked_pdf(path):
    text_pdf(path, encrypt="sesame")
    assert [x.text for x in documents.read(path, password="sesame")] == [LINE]
    for password, message in ((None, "locked, and needs a password"), ("open", "the password is wrong")):
        with pytest.raises(ValueError, match=message):
            list(documents.read(path, password=password))


def test_field_121_a_pdf_of_no_pages(path):
    pdfium.PdfDocument.new().save(path)
    with pytest.raises(ValueError, match="no pages"):
        read(path)


def test_field_121_a_phones_photograph(path, monkeypatch):
    pillow_heif = pytest.importorskip("pillow_heif", reason="needs the extra `documents`")
    pillow_heif.from_pillow(Image.new("RGB", (64, 32), "red")).save(path)
    assert read(path)[0].getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=5)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ValueError, match="pip install pillow-heif"):
        read(path)


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_PAGES", "too many pages"), ("MAX_PIPED_BYTES", "too much")]
)
def test_a_document_past_a_limit_is_refused(path, monkeypatch, limit, message):
    monkeypatch.setattr(documents.files, limit, 2)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text_pdf(path, "abc").read_bytes())))
    with pytest.raises(ValueError, match=message):
        read("-")


@pytest.mark.parametrize("turn", [0, 90, 180, 270])
@pytest.mark.parametrize("text", ["", "Page 12"])
def test_a_scans_margin_may_hold_print_or_only_a_shadow(turn, text):
    sheet = Image.new("L", (1000, 1400), 228)
    ImageDraw.Draw(sheet).polygon([(0, 0), (12, 0), (4, 1400), (0, 1400)], 30)
    ImageDraw.Draw(sheet).line([(0, 1385), (1000, 1392)], 120, 3)
    ImageDraw.Draw(sheet).text((400, 4), text, 20, font_size=22)
    scan = (np.asarray(sheet) + np.random.default_rng(0).normal(0, 7, (1400, 1000))).clip(0, 255)
    image = Image.fromarray(scan.astype("uint8")).convert("RGB").rotate(turn, expand=True)
    assert marks_on(image) is (Marks.CLEAR if text else Marks.NONE)


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "MPO"])
def test_an_animations_unread_frames_make_it_incomplete(path, format):
    first, *others = (Image.new("RGB", (8, 8), colour) for colour in ("red", "green", "blue"))
    first.save(path, format, save_all=True, append_images=others)
    (page,) = documents.read(path)
    assert page.flaw == (None if format == "MPO" else "only its first frame is read")
