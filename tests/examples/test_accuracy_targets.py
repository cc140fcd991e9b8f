from functools import cache

import pytest

pytest.importorskip("matplotlib", reason="needs the extra `bench`")
pytest.importorskip("rapidfuzz", reason="needs the extra `bench`")

from tools.accuracy import models, pages
from tools.accuracy.scoring import error_rate

pytestmark = pytest.mark.model
perplexity = cache(models.perplexity)


@pytest.fixture(autouse=True)
def two_threads(native, set_threads):
    set_threads(2)


@pytest.mark.parametrize(("compute", "rise"), [("bfloat16", 0.002), ("int8", 0.015)])
def test_perplexity_barely_rises(compute, rise):
    assert perplexity(compute) <= perplexity("float32") * (1 + rise)


def test_int8_reads_a_page_within_four_characters_of_float32():
    page = pages.render("two columns")
    exact, narrow = (error_rate([page.text], models.read([page], mode)) for mode in ("float32", "int8"))
    assert exact < 2
    assert narrow <= exact + 100 * 4 / len(page.text)  # the target in points is for all the pages together
