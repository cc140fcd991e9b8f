"""granite-docling's real weights on pages of our own."""

from pathlib import Path

import pytest

from paddle_fusion import documents, models
from paddle_fusion.documents.conversion import DEFAULT_MODEL
from paddle_fusion.documents.text_layer import f1
from tools.sample_pdf import TRAFFIC

pytest.importorskip("docling_core", reason="needs the extra `documents`")
pytestmark = pytest.mark.model
SAMPLE = Path(__file__).parents[2] / "examples/sample.pdf"


@pytest.fixture(autouse=True)
def two_threads(native, set_threads):
    set_threads(2)


def test_the_sample_and_a_scan_of_it_upside_down(tmp_path):
    (page,) = documents.read(SAMPLE)
    page.image.rotate(180).save(scan := tmp_path / "scan.jpg")
    for result in documents.convert([SAMPLE, scan], compute_dtype="int8"):
        assert f1(page.text, result.text) > 0.97 and (result.warnings, result.error) == ([], None)
        assert all(f"| {' | '.join(row)} |" in result.text for row in TRAFFIC)


def test_us_letter_takes_13_tiles():
    model, (page,) = models.load(DEFAULT_MODEL), documents.read(SAMPLE)
    assert [len(model.processor(x, "")[1]) for x in (page.image, model.fitted(page.image))] == [
        17,
        13,
    ]
