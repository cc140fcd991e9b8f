"""The benchmarks write the figures of docs/performance.md."""

from importlib.util import find_spec

from tools.benchmarks import record

PAGE = record.PAGE.read_text("utf-8")


def test_every_table_lies_in_a_section_that_a_benchmark_writes():
    assert "|" not in record.SECTION.sub("", PAGE)
    for section in record.SECTION.finditer(PAGE):
        module = next(word for word in section["command"].split() if "=" not in word)
        assert find_spec(f"tools.benchmarks.{module}") and "|---" in section["figures"]


def test_recording_replaces_one_section_and_drops_the_targets():
    page = "A\n<!-- a: x -->\nold\n<!-- end -->\nB\n<!-- b: y -->\nkept\n<!-- end -->\n"
    row = "| 1.50 (≥ 2, MISSED) | 0.9 (≤ 1.2) | 1.1 (target over PyTorch: 1.3 (≥ 1.2)) | 2 (≥ 1), f(x) |"
    found = record.with_figures(page, "a", f"{row}\nNote\n")
    assert found == page.replace("old\n", "| 1.50 | 0.9 | 1.1 | 2, f(x) |\n\nNote\n\n")
