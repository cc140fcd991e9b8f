"""How a page is tried again, with the model's answers scripted."""

import numpy as np
import pytest
from PIL import Image

from paddle_fusion import documents, models
from paddle_fusion.documents import Page
from paddle_fusion.documents.doctags import boxes, plain_text
from paddle_fusion.documents.orientation import likely_turns
from paddle_fusion.documents.reading import Answer, PageReader
from tests.documents.samples import LINE, faded_scan, text_pdf

BOX = "<loc_0><loc_0><loc_499><loc_499>"


@pytest.fixture(scope="module")
def model(tiny_folder):
    return models.load(tiny_folder)


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), "uint8"))


def read(model, script, text="", size=(300, 400), turn=0):
    """`script` has each answer's words and finish. -> the reading, its words, and the requests"""
    steps, requests, answer = PageReader(model, None).read(Page(1, noise(*size), text, turn=turn)), [], None
    for words, finish in script:
        requests.append(steps.send(answer).request)
        answer = Answer(model.chat.tokenizer.encode(f"<text>{BOX}{words}").ids, finish)
    with pytest.raises(StopIteration) as end:
        steps.send(answer)
    return end.value.value, " ".join(plain_text(end.value.value.doctags).split()), requests


def test_a_loop_is_tried_again_by_drawing(model):
    reading, words, (first, second) = read(model, [("a", "loop"), ("whole", "stop")])
    assert (words, reading.error) == ("whole", None)
    assert first.temperature == 0 < second.temperature and second.embeddings is first.embeddings


def test_a_cut_page_is_read_in_halves(model):
    reading, words, _ = read(model, [("a b", "length"), ("top", "stop"), ("bottom", "stop")])
    (_, _, _, middle), (_, top, _, bottom) = boxes(reading.doctags)
    assert (words, reading.error) == ("top bottom", None) and 200 < middle <= top < 300 and bottom == 499


def test_a_page_that_still_fails_keeps_its_fullest_reading(model):
    script = [("a", "loop"), ("a b c d", "loop"), ("a", "stop"), ("b", "loop"), ("b", "length")]
    reading, words, _ = read(model, script)
    assert words == "a b c d" and "loop" in reading.error


def test_a_retry_that_gives_up_early_does_not_hide_the_failure(model):
    reading, words, _ = read(model, [("a b c d", "loop"), ("", "stop")])
    assert words == "a b c d" and "loop" in reading.error


def test_junk_from_a_wrong_turn_does_not_beat_a_cut_reading(model, monkeypatch):
    monkeypatch.setattr("paddle_fusion.documents.reading.likely_turns", lambda image: [0, 180])
    script = [("a b c", "length"), ("x", "stop"), ("a b c", "length"), ("a b", "stop"), ("c d", "stop")]
    assert read(model, script, "A stamp x", turn=None)[1] == "a b c d"


@pytest.mark.parametrize("size", [(1, 40), (40, 1)])
def test_a_strip_of_one_pixel_is_not_turned(size):
    assert likely_turns(noise(*size)) == [0]


@pytest.mark.parametrize(("halves", "kept"), [("x ", "some"), ("word ", "word")])
def test_much_missing_text_is_looked_for_in_halves(model, halves, kept):
    script = [("some", "stop"), (halves * 9, "stop"), (halves * 10, "stop")]
    reading, words, (first, *_) = read(model, script, "some" + " word" * 19)
    assert words.split()[0] == kept and bool(reading.warnings) == bool(reading.error) == (kept == "some")
    assert model.decode(first.draft).startswith("some word")


@pytest.mark.parametrize(
    ("turns", "script", "words", "size"),
    [
        ([0, 180], [("a", "stop")], "a", (300, 400)),
        ([0, 180], [("x", "loop"), ("a", "stop")], "a", (300, 400)),
        ([180, 0], [("x x x", "stop"), ("a b", "stop")], "a b", (300, 400)),
        ([90, 270, 0], [("a b", "stop"), ("x y", "loop"), ("a", "stop")], "a b", (400, 300)),
    ],
)
def test_the_reading_settles_which_way_up_a_scan_is(model, monkeypatch, turns, script, words, size):
    monkeypatch.setattr("paddle_fusion.documents.reading.likely_turns", lambda image: turns)
    reading, found, _ = read(model, script, turn=None)
    assert (found, reading.size, reading.error) == (words, size, None)


@pytest.mark.parametrize("turn", [0, 90, 180, 270])
@pytest.mark.parametrize("skew", [0, 2])
def test_the_likeliest_turn_sets_print_upright(tmp_path, turn, skew):
    (page,) = documents.read(text_pdf(tmp_path / "a.pdf", [f"{LINE}\n" * 20]))
    scan = page.image.rotate(skew, fillcolor="white").reduce(2).rotate(-turn, expand=True)
    assert likely_turns(scan)[0] == turn


def test_a_long_page_is_read_in_pieces(model):
    reading, words, _ = read(model, [(x, "stop") for x in "abc"], size=(200, 6000))
    assert words == "a b c" and reading.size == (200, 6000)


def test_the_faded_end_of_a_long_page_is_reported(model):
    image = Image.new("RGB", (1000, 4000), (240,) * 3)
    image.paste(noise(1000, 1000))
    for top in (2600, 1200):
        image.paste(faded_scan(f"{LINE}\n" * 40, 20, 3), (0, top))
    steps = PageReader(model, None).read(Page(1, image, turn=0))
    next(steps)
    with pytest.raises(StopIteration) as end:
        steps.send(Answer(model.chat.tokenizer.encode(f"<text>{BOX}top").ids, "stop"))
    assert "top" in end.value.value.doctags and "too faint" in end.value.value.error


def test_equal_tiles_are_encoded_once(model, monkeypatch):
    image, embed, encoded = Image.new("RGB", (64, 64), "white"), model.embed, []
    image.paste(noise(8, 8))
    monkeypatch.setattr(model, "embed", lambda tile, pause: encoded.append(tile) or embed(tile, pause))
    found = model.request(image, "Read").embeddings.numpy()
    expected = [embed(tile, lambda: None).numpy() for tile in model.processor(image, "Read")[1]]
    assert (len(encoded), len(expected)) == (3, 5) and np.array_equal(found, np.concatenate(expected))
