"""From a model's answer to each format: nothing is lost, and a page's text stays text."""

import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image

pytest.importorskip("docling_core", reason="needs the extra `documents`")

from docling_core.types.doc import DoclingDocument

from paddle_fusion.documents.doctags import mended
from paddle_fusion.documents.export import Exporter
from paddle_fusion.documents.page import Reading
from paddle_fusion.documents.text_layer import differences, omission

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
    r"$5 or 6$ $$x$$ ~a~ C:\_a\_ b",
    "Invoice #",
    "##",
    "Use the <form> and <code> elements, <picture>, <reference> or </title>.",
    "<title>Hi</title> <text>a</text> <code>b</code> <caption>c</caption> <ordered_list> d",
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
        r"\text{<img src=x>} \<img src=x> \\$$ \text{</math><script>}",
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


@pytest.mark.parametrize(
    ("cells", "rows"),
    [
        ("<fcel>a<fcel>b<nl><fcel>c<ucel><nl><fcel>d", ["a|b", "c|b", "d|"]),
        ("<ched><ched>Q1<nl><fcel>a<fcel><nl>", ["|Q1", "a|"]),
        ("<rhed> <fcel><lcel><nl><srow><fcel>a<fcel>", ["||", "|a|"]),
        (f"<fcel>{OTHER}a<fcel>{OTHER}<nl>", ["a|"]),
    ],
)
def test_short_rows_and_cells_with_no_text_are_empty_cells(cells, rows):
    head, _, *body = exported("markdown", f"<otsl>{BOX}{cells}").replace(" ", "").split()
    assert [head, *body] == [f"|{row}|" for row in rows]


def test_no_jumble_of_cells_fails_or_loses_a_word():
    parts = [f"<{x}>" for x in ("fcel", "ecel", "lcel", "ucel", "ucel", "xcel", "ched", "rhed", "srow")]
    parts += ["<nl>"] * 4 + [BOX, " ", f"<caption>{BOX}c</caption>", f"<footnote>{BOX}f</footnote>"]
    random = np.random.default_rng(0)
    for index in range(300):
        answer = ("<otsl>", "<chart>")[index % 5 == 0] + BOX
        answer += "".join(f"w{i}w" if random.random() < 0.25 else random.choice(parts) for i in range(20))
        output = exported(("markdown", "html", "text", "json")[index % 4], answer)
        assert set(re.findall(r"w\d+w", answer)) <= set(re.findall(r"w\d+w", output)), answer
        assert not re.search(r"(cel|hed|srow|nl)(>|&gt;)", output), answer


@pytest.mark.parametrize("box", [BOX, ""])
def test_code_may_hold_what_looks_like_doctags(box):
    code = "<head><title>Hi</title></head>\n<form><code>x</code></form>"
    answer = f"<form>{BOX}<code>{box}<_HTML_>{code}</code></form><text>{BOX}End</text>"
    assert exported("markdown", answer) == f"```\n{code}\n```\n\nEnd\n"


def test_a_list_or_a_wrapper_ends_an_open_text():
    answer = f"<form><text>{BOX}a</form><unordered_list>\n<list_item>{BOX}b"
    assert exported("markdown", answer) == "a\n\n- b\n"


def test_markdown_has_no_formula_or_code_that_the_page_lacks():
    assert exported("markdown", f"<text>{BOX}$5 or 6$ ~a~") == "\\$5 or 6\\$ \\~a\\~\n"
    shown = Shown("markdown", f"<text>{BOX}a\n\n    b_c & d\n\n\t# e")
    assert (shown.tags, shown.text) == (["p"] * 3, "a\nb_c & d\n# e\n")


def test_a_formula_keeps_its_end_and_its_signs():
    assert exported("markdown", f"<formula>{BOX}x \\</formula>") == "$$x \\ $$\n"
    assert exported("markdown", rf"<formula>{BOX}x \\$$</formula>") == r"$$x \\\$\$ $$" + "\n"
    answer = rf"<formula>{BOX}\text{{if a<b}}</formula>"
    assert "if\xa0a<b" in Shown("html", answer).text
    assert exported("markdown", answer) == "$$\\text{if a< b}$$\n"


def test_html_shows_whether_a_box_is_ticked():
    answer = f"<checkbox_selected>{BOX}yes</checkbox_selected><checkbox_unselected>{BOX}no"
    assert Shown("html", answer).text.split() == ["☑", "yes", "☐", "no"]


def test_an_ordered_list_keeps_its_numbers():
    items = "".join(f"<list_item>{BOX}{x}</list_item>" for x in ("7. Seven", "8) Eight", "1.5 kg"))
    answer = f"<ordered_list>{items}</ordered_list>"
    assert exported("markdown", answer) == exported("text", answer) == "7. Seven\n8. Eight\n9. 1.5 kg\n"
    assert "'7. ';\">Seven</li>" in exported("html", answer)


def test_json_needs_no_image_of_a_page_s_size(monkeypatch):
    made, new = [], Image.new
    monkeypatch.setattr(Image, "new", lambda mode, size: made.append(size) or new(mode, size))
    exporter, sizes = Exporter("json", "name"), [(2500, 3500), (2501, 3500), (250, 100)]
    for number, size in enumerate(sizes, 1):
        exporter.add(number, Reading(mended(f"<text>{BOX}a"), size))
    document = DoclingDocument.model_validate_json(exporter.end())
    assert set(made) == {(500, 500)}
    assert [page.size.as_tuple() for page in document.pages.values()] == sizes
    assert document.texts[2].prov[0].bbox.as_tuple() == (5, 4, 15, 8)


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


def test_a_lost_column_is_named():
    layer = "Loss Time\nA 0.96 0.93 2.73\nB 0.97 0.92 5.39\nAn axis: 10 20 30"
    table = f"<otsl>{BOX}<fcel>A<fcel>0.96<fcel>0.93<nl><fcel>B<fcel>0.97<fcel>0.92<nl></otsl>"
    assert differences(layer, table)[-1] == "a table lacks numbers that its text layer has: 2.73, 5.39"
    assert omission(layer, table) == "a table has lost numbers"


def test_missing_words_are_an_omission_unless_a_picture_or_a_junk_layer_explains_them():
    layer, answer = "we ran trials" + " more" * 19, f"<text>{BOX}We ran trials</text>"
    assert omission(layer, answer) == omission(layer, "") == "much of its text is missing"
    assert omission(layer, f"{answer}<picture>{BOX}</picture>") is omission("xq " * 30, answer) is None


def test_a_page_may_spell_the_tags_of_cells_and_boxes():
    words = "A row ends in <nl>, a cell is <fcel>, and <loc_12> is a place."
    reading = Reading(mended(f"<text>{BOX}{words}</text>", words))
    assert Exporter("text", "name").add(1, reading) == words + "\n"


def test_lettered_items_get_no_numbers():
    items = f"<list_item>{BOX}a) Salt</list_item><list_item>{OTHER}b) Pepper</list_item>"
    assert exported("markdown", f"<ordered_list>{items}</ordered_list>") == "- a) Salt\n- b) Pepper\n"


@pytest.mark.parametrize("to", ["markdown", "html", "text", "json"])
def test_a_page_that_cannot_be_parsed_keeps_its_words(to, monkeypatch):
    load = DoclingDocument.load_from_doctags

    def fail_on_tables(tags, name):
        if "<otsl>" in tags.pages[0].tokens:
            raise IndexError("a cell")
        return load(tags, name)

    monkeypatch.setattr(DoclingDocument, "load_from_doctags", fail_on_tables)
    exporter, reading = Exporter(to, "name"), Reading(f"<otsl>{BOX}<fcel>Salt<nl></otsl>")
    assert "Salt" in exporter.add(1, reading) + exporter.end()
    assert "IndexError" in reading.error
