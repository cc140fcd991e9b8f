"""From a model's answer to each format: nothing is lost, and a page's text stays text."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest
from markdown_it import MarkdownIt

pytest.importorskip("docling_core", reason="needs the extra `documents`")

from docling_core.types.doc import DoclingDocument

from paddle_fusion.documents.doctags import mended
from paddle_fusion.documents.export import Exporter
from paddle_fusion.documents.page import Reading
from paddle_fusion.documents.text_layer import differences

BOX, OTHER = "<loc_10><loc_20><loc_30><loc_40>", "<loc_10><loc_50><loc_30><loc_60>"
HOSTILE = [
    "<script>alert(1)</script>",
    "a <b and c> d, p <0.05 &amp; x_1_",
    "[here](javascript:alert(1)) ![](//example.invalid/a.png) <a@example.invalid>",
    "# *not* **bold** `code` ~~gone~~ \\* a|b",
    "- 1. item",
    "1. item",
    "[1]: //example.invalid",
    "---",
    "```",
]
PLACES = {
    "text": "<text>{box}{}</text>",
    "heading": "<section_header_level_1>{box}{}</section_header_level_1>",
    "item": "<unordered_list><list_item>{box}{}</list_item></unordered_list>",
    "cell": "<otsl>{box}<ched>Name<nl><fcel>{}<nl></otsl>",
    "caption": "<picture>{box}<caption>{box}{}</caption></picture>",
    "code": "<code>{box}<_Python_>{}</code>",
}


def exported(to, *answers):
    exporter = Exporter(to, "name")
    pages = [exporter.add(2 * i + 3, Reading(mended(x), (1000, 2000))) for i, x in enumerate(answers)]
    return "".join(pages) + exporter.end()


class Shown(HTMLParser):
    """What a browser makes of an output."""

    def __init__(self, to, answer):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        output = exported(to, answer)
        renderer = MarkdownIt("commonmark").enable(["table", "strikethrough"])
        self.feed(renderer.render(output) if to == "markdown" else output.partition("<body>")[2])

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("to", ["markdown", "html"])
@pytest.mark.parametrize("place", PLACES)
def test_text_stays_text(to, place):
    harmless = Shown(to, PLACES[place].format("Hello", box=BOX))
    for text in HOSTILE:
        shown = Shown(to, PLACES[place].format(text, box=BOX))
        assert (shown.tags, shown.text) == (harmless.tags, harmless.text.replace("Hello", text))


@pytest.mark.parametrize("to", ["markdown", "html"])
def test_a_formula_holds_no_markup(to):
    for latex in (
        *HOSTILE,
        r"\href{javascript:alert(1)}{x}",
        r'\color{" onclick="x}{y}',
        "$$\n\n<img src=x>",
    ):
        shown = Shown(to, f"<formula>{BOX}{latex}</formula>")
        assert not {"script", "img", "a"} & set(shown.tags) and not {"href", "onclick"} & shown.attributes


def test_markdown_has_tables_formulas_code_and_furniture():
    answer = (
        f"<doctag><page_header>{BOX}Head</page_header>\n<otsl>{BOX}<ched>a<ched>b<nl><fcel>1<fcel>2<nl></otsl>"
        f"<formula>{BOX}x ^ 2</formula><code>{BOX}<_C++_>vector<int> v;\n  f(v);</code></doctag>"
    )
    assert exported("markdown", answer, "", f"<text>{BOX}End</text>").split("\n\n") == [
        "Head",
        "| a | b |\n| - | - |\n| 1 | 2 |",
        "$$x ^ 2$$",
        "```\nvector<int> v;\n  f(v);\n```",
        "End\n",
    ]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (f"<text>{BOX}cut short", "cut short"),
        (f"<text>{BOX}one</text><text><loc_1", "one"),
        (f"<otsl>{BOX}<fcel>a<fcel>b<nl><fcel>c", "a b c"),
        (f"<ordered_list><list_item>{BOX}one</list_item><list_item>{OTHER}tw", "one tw"),
        (f"<paragraph>{BOX}one</paragraph><list_item>{BOX}two</list_item>", "one two"),
        (f"<unordered_list><text>{BOX}one</text></unordered_list> two", "one two"),
        (f"<text>{BOX}one<text>{OTHER}two</text></text>", "one two"),
        (f"<picture>{BOX}<logo>one</picture>", "one"),
        (
            "<picture><loc_90><loc_700><loc_9><loc_700><caption><loc_1><loc_1><loc_1><loc_1>one</caption>",
            "one",
        ),
        (
            f"<key_value_region>{BOX}<key_0>one<link_1></key_0><value_1>two</value_1></key_value_region>",
            "one two",
        ),
        ("no markup at all", "no markup at all"),
        (f"<text>{BOX}one</text><text>{OTHER}two</text>" * 2 + f"<text>{BOX}on", "one two"),
        (f"<text>{BOX}one</text><text>{OTHER}one</text>", "one one"),
    ],
)
@pytest.mark.parametrize("to", ["markdown", "html"])
def test_each_element_is_given_once_however_it_ends(to, answer, words):
    assert Shown(to, answer).text.replace("1.", "").replace(" ", "").replace("\n", "") == words.replace(
        " ", ""
    )


def test_no_jumble_of_tags_fails_or_loses_a_word():
    tags = "text otsl picture chart caption footnote list_item unordered_list"
    tags += " code formula inline key_value_region"
    parts = [
        BOX,
        BOX,
        "<fcel>",
        "<nl>",
        "<lcel>",
        *(f"<{x}{tag}>" for tag in tags.split() for x in ("", "/")),
    ]
    random = np.random.default_rng(0)
    for _ in range(300):
        answer = "".join(f" w{i}w " if random.random() < 0.3 else random.choice(parts) for i in range(14))
        for to in ("markdown", "html"):
            output = exported(to, answer)
            assert [i for i in range(14) if f"w{i}w" in answer and f"w{i}w" not in output] == [], answer


def test_several_pages_make_one_document():
    answers = f"<text>{BOX}a < b</text>", "", f"<picture>{OTHER}</picture>"
    document = DoclingDocument.model_validate(json.loads(exported("json", *answers)))
    assert list(document.pages) == [3, 5, 7] and document.pages[3].image is document.pictures[0].image is None
    (text,), (picture,) = document.texts, document.pictures
    assert (text.text, text.prov[0].bbox.as_tuple(), picture.prov[0].page_no) == (
        "a < b",
        (20, 80, 60, 160),
        7,
    )
    assert exported("html", *answers).count("<body>") == exported("html", *answers).count("</html>") == 1
    assert exported("doctags", *answers).split("\n<page_break>\n")[0] == f"<doctag>{answers[0]}"
    assert exported("text", *answers) == "a < b\n"


def test_an_answer_is_compared_with_the_text_layer():
    layer = "We ran 1,200 trials, of which \u00bd took 0.965 s and the \ufb01rst took 7 s."
    answer = f"<text>{BOX}We ran 1,200 trials, of which 1/2 took 0.965 s and the first took 7 s.</text>"
    assert differences(layer, answer) == differences("", answer) == differences("Scanned", answer) == []
    (warning,) = differences(layer, answer.replace("0.965", "0.895"))
    assert warning.endswith("does not have: 0.895")
    assert differences(layer + " more" * 19, answer) == ["50% of the words in its text layer are missing"]
