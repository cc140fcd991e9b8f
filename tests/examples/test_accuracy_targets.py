from functools import cache

import pytest

pytest.importorskip("matplotlib", reason="needs the extra `bench`")

from tools.accuracy import models

pytestmark = pytest.mark.model
perplexity = cache(models.perplexity)


@pytest.fixture(autouse=True)
def two_threads(native, set_threads):
    set_threads(2)


@pytest.mark.parametrize(("compute", "rise"), [("bfloat16", 0.002), ("int8", 0.015)])
def test_perplexity_barely_rises(compute, rise):
    assert perplexity(compute) <= perplexity("float32") * (1 + rise)
