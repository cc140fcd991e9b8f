"""Loops are stopped within 200 tokens, and what really repeats on a page is not."""

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from paddle_fusion.documents.loops import LoopDetector

OPENING = "<doctag><text><loc_9><loc_9><loc_90><loc_20>A sound start.</text>"
TABLE = "<otsl><loc_20><loc_20><loc_480><loc_480>"
RANDOM = np.random.default_rng(0)


def box(top, height=7):
    return f"<loc_40><loc_{top}><loc_200><loc_{top + height}>"


def tokens_until_stopped(repetition, digits, page_text="", prompt=""):
    """From where `repetition` starts. A token is a tag, a word or a few digits, as in real tokenizers."""
    split = pre_tokenizers.Split(Regex(rf"<loc_|</?[a-z_]+>|\d{{1,{digits}}}| ?[A-Za-z]+|[\s\S]"), "isolated")
    pieces = [piece for piece, _ in split.pre_tokenize_str(OPENING + repetition)]
    tokenizer = Tokenizer(models.WordLevel({x: i for i, x in enumerate(dict.fromkeys(pieces))}, "<doctag>"))
    tokenizer.decoder = decoders.Fuse()
    detector, skipped = LoopDetector(tokenizer, page_text, prompt), len(split.pre_tokenize_str(OPENING))
    stops = (
        i + 1 - skipped for i, x in enumerate(pieces) if detector.add(tokenizer.token_to_id(x)) is not None
    )
    return next(stops, None)


LOOPS = {
    "a word": "<text>" + " the" * 999,
    "digits": "<text>" + "0" * 5000,
    "a sentence": "<text>" + " It was the best of times, it was the worst of times." * 99,
    "counting": "<text>" + " ".join(f"1/{i}" for i in range(80, 999)),
    "counting by fives": "<text>" + ", ".join(map(str, range(0, 9999, 5))),
    "an element": f"<text>{box(30)}Again</text>\n" * 99,
    "counting in one box": "".join(f"<text>{box(30)}1/{i}</text>\n" for i in range(80, 300)),
    "boxes that creep": "".join(f"<text>{box(30 + i)}Again</text>\n" for i in range(99)),
    "boxes off the page": "".join(f"<text>{box(490 + 9 * i)}Again</text>\n" for i in range(99)),
    "within a cell": TABLE + "<fcel>" + " no" * 999,
    "a row with no end": TABLE + "<ecel>" * 999,
    "more rows than fit": f"<otsl>{box(30, 40)}" + "<fcel>0<fcel>0<nl>" * 999,
}
REAL = {
    "a table of zeros": TABLE + ("<fcel>0.00" * 9 + "<nl>") * 70 + "</otsl>",
    "numbered rows": TABLE + "".join(f"<fcel>{i}<fcel>Widget<fcel>yes<nl>" for i in range(70)) + "</otsl>",
    "equal lines": "".join(f"<text>{box(8 * i)}Item {i}: none</text>\n" for i in range(60)),
    "figures": "<text>" + ", ".join(map(str, RANDOM.integers(1000, size=600))),
    "dot leaders": "".join(f"<text>{box(9 * i)}Part {i}{' .' * 70} {7 * i}</text>\n" for i in range(30)),
    "a paragraph twice": 2 * f"<text>{box(30)}{' '.join(RANDOM.choice(list('abcdefgh'), 300))}</text>",
}


@pytest.mark.parametrize("digits", [1, 3])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_stopped_within_200_tokens(name, digits):
    assert 100 < tokens_until_stopped(LOOPS[name], digits) <= 200


@pytest.mark.parametrize("digits", [1, 3])
@pytest.mark.parametrize("name", REAL)
def test_real_repetition_is_let_through(name, digits):
    assert tokens_until_stopped(REAL[name], digits) is None


def test_the_text_layer_vouches_for_as_much_as_it_holds():
    assert 300 < tokens_until_stopped("<text>" + " no" * 999, 3, "No " * 300) < 320


def test_a_table_is_held_to_the_text_layer_too():
    table = TABLE + "<fcel>Widget<fcel>yes<nl>" * 120
    assert tokens_until_stopped(table, 3, "Widget yes " * 120) is None
    assert tokens_until_stopped(table, 3, "Widget yes") <= 200


def test_a_long_period_is_stopped_as_it_comes_a_third_time():
    paragraph = " " + " ".join(RANDOM.choice(list("abcdefgh"), 150))
    assert 150 + 150 < tokens_until_stopped("<text>" + paragraph * 9, 3) <= 150 + 200


@pytest.mark.parametrize("prompt", ["Count from 1 to 300.", "Count to three hundred", "Count to 1,000"])
def test_a_prompt_may_ask_for_a_repetition(prompt):
    assert tokens_until_stopped(", ".join(map(str, range(1, 301))), 1, prompt=prompt) is None
    assert tokens_until_stopped(", ".join(map(str, range(1, 1200))), 1, prompt=prompt)
