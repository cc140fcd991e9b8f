"""What a PDF's structure must not change about its page."""

import numpy as np
import pytest
from PIL import Image
from reportlab.lib.pdfencrypt import StandardEncryption
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from paddle_fusion import documents
from tests.documents.samples import LINE, text_pdf


def stream(content, entries=""):
    return f"<<{entries}/Length {len(content)}>>\nstream\n{content}\nendstream"


@pytest.mark.parametrize("kind", ["Link", "Widget"])
def test_an_annotated_page_keeps_what_it_inherits(tmp_path, kind):
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1/MediaBox[0 0 800 400]/Resources<</XObject<</X 5 0 R>>>>>>",
        f"<</Type/Page/Parent 2 0 R/Contents 4 0 R/Annots[<</Subtype/{kind}/Rect[5 5 9 9]/Border[0 0 0]>>]>>",
        stream("/X Do"),
        stream("600 0 200 400 re f", "/Subtype/Form/BBox[0 0 800 400]"),
    ]
    body = "".join(f"{number} 0 obj\n{x}\nendobj\n" for number, x in enumerate(objects, 1))
    (tmp_path / "a.pdf").write_text(f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF")
    (page,) = documents.read(tmp_path / "a.pdf")
    assert page.image.size == (2048, 1024) and np.mean(page.image) == pytest.approx(0.75 * 255, abs=1)


def test_a_password_does_not_lock_out_a_file_that_needs_none(tmp_path):
    path = text_pdf(tmp_path / "a.pdf", encrypt=StandardEncryption("", ownerPassword="owner"))
    assert [x.text for x in documents.read(path, password="sesame")] == [LINE]


def test_a_stamp_neither_turns_a_scan_nor_is_dropped_as_blank(tmp_path):
    grain = np.random.default_rng(0).normal(235, 3, (400, 300)).astype("uint8")
    canvas = Canvas(str(tmp_path / "a.pdf"), (300, 400))
    canvas.drawImage(ImageReader(Image.fromarray(grain)), 0, 0, 300, 400)
    canvas.rotate(90)
    canvas.setFillGray(0.85)
    canvas.drawString(20, -20, LINE)
    canvas.save()
    (page,) = documents.read(tmp_path / "a.pdf")
    assert (page.text, page.turn, page.is_blank) == (LINE, None, False)
