import numpy as np
import pytest

pytest.importorskip("matplotlib", reason="needs the extra `bench`")
pytest.importorskip("rapidfuzz", reason="needs the extra `bench`")

from tools.accuracy import pages
from tools.accuracy.scoring import error_rate, plain_text


@pytest.mark.parametrize(
    ("doctags", "text"),
    [
        ("<doctag><text><loc_9><loc_40>Two\n Globes </text>\n</doctag><|end_of_text|>", "Two Globes"),
        ("<otsl><ched>No.<ched>Weight<nl><fcel>1<fcel>79.19<nl></otsl>", "No. Weight 1 79.19"),
        ("<text>1 < 2 and 3 > 2</text>", "1 < 2 and 3 > 2"),
    ],
)
def test_markup_is_stripped(doctags, text):
    assert plain_text(doctags) == text


@pytest.mark.parametrize(
    ("reading", "rate"),
    [("<text>Body</text>", 0), ("body", 25), ("Bod", 25), ("Boddy", 25), ("", 100), ("Body Body", 125)],
)
def test_error_rate(reading, rate):
    assert error_rate(["Body"], [reading]) == rate


def test_the_total_weighs_pages_by_their_length():
    assert error_rate(["a", "Particles"], ["b", "Particles"]) == 10


@pytest.mark.parametrize("name", pages.LAYOUTS)
def test_a_page_is_full_and_nothing_is_cut_off(name):
    page = pages.render(name)
    ink = np.asarray(page.image.convert("L").resize((512, 128))) < 180
    assert ink.reshape(2, 64, 4, 128).mean((1, 3)).min() > 0.003  # in both halves of each tile
    assert ink[2:-2, 2:-2].sum() == ink.sum()
    assert 500 < len(page.text) < 1400 and page.text == plain_text(page.text)
    assert page == pages.render(name)


def test_columns_are_in_reading_order():
    assert pages.render("two columns").text in " ".join(pages.TEXT.read_text("utf-8").split())
