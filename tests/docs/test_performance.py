"""The benchmarks write the figures of docs/performance.md."""

import shlex
from importlib.util import find_spec

import pytest

from tests.docs.figures import PAGE, SECTIONS, assert_quotient, checked_quotients, tables
from tools.benchmarks import record

# The others hold no figure that follows from two more in its table.
WITH_QUOTIENTS = ["ocr-page", "operators", "patched-models", "lora", "loss"]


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
        checked_quotients("| Unpatched | Patched | Ratio |\n|---|---|---|\n| 32.4 ms | 16.1 ms | 2.04 |")


def test_recording_keeps_the_first_table_without_targets_and_names_the_cpu():
    page = "A\n<!-- a: x --y -->\nold\n<!-- end -->\nB\n<!-- b: y -->\nkept\n<!-- end -->\n"
    row = "| 1.50 (≥ 2, MISSED) | 0.9 (≤ 1.2) | 1.1 (target over PyTorch: 1.3 (≥ 1.2)) | 2 (≥ 1), f(x) |"
    output = f"A CPU, kernels avx2, paddle_fusion 1\n\n{row}\nNote\n| more |\n"
    figures = "\n| 1.50 | 0.9 | 1.1 | 2, f(x) |\n\n*A CPU, avx2 kernels. Benchmark: `x --y`*\n\n"
    assert record.with_figures(page, "a", output) == page.replace("old\n", figures)
    with pytest.raises(SystemExit, match="no table"):
        record.with_figures(page, "a", "A CPU, kernels avx2, paddle_fusion 1\n")
