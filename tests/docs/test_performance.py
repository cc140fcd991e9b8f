"""The benchmarks write the figures of docs/performance.md."""

import shlex
from importlib.util import find_spec

import pytest

from tests.docs.figures import PAGE, SECTIONS, assert_quotient, checked_quotients, tables
from tools.benchmarks import record

# The others hold no figure that follows from two more in its table.
WITH_QUOTIENTS = ["ocr-page", "operators", "avx2", "rotary", "linears", "avx2-linears", "experts"]
WITH_QUOTIENTS += [
    "patched-models",
    "training",
    "lora",
    "loss",
    "linear-attention",
    "linear-attention-formers",
]


def command_of(name):
    module, *arguments = (word for word in shlex.split(SECTIONS[name]["command"]) if "=" not in word)
    return f"tools.benchmarks.{module}", arguments


def test_every_table_lies_in_a_section_that_a_benchmark_writes():
    assert "|" not in record.SECTION.sub("", PAGE)
    for name, section in SECTIONS.items():
        assert find_spec(command_of(name)[0]) and tables(section["figures"])


@pytest.mark.parametrize("name", WITH_QUOTIENTS)
def test_each_ratio_follows_from_the_times_beside_it(name):
    assert checked_quotients(SECTIONS[name]["figures"]) > 0


def test_a_ratio_that_is_off_by_more_than_rounding_is_found():
    assert_quotient("2.01", "32.4 ms", "16.1 ms")
    with pytest.raises(AssertionError):
        checked_quotients("| Stock | Patched | Ratio |\n|---|---|---|\n| 32.4 ms | 16.1 ms | 2.04 |")


def test_recording_replaces_one_section_and_drops_the_targets():
    page = "A\n<!-- a: x -->\nold\n<!-- end -->\nB\n<!-- b: y -->\nkept\n<!-- end -->\n"
    row = "| 1.50 (≥ 2, MISSED) | 0.9 (≤ 1.2) | 1.1 (target over PyTorch: 1.3 (≥ 1.2)) | 2 (≥ 1), f(x) |"
    found = record.with_figures(page, "a", f"{row}\nNote\n")
    assert found == page.replace("old\n", "| 1.50 | 0.9 | 1.1 | 2, f(x) |\n\nNote\n\n")
