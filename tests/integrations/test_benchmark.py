"""The benchmarks print what docs/performance.md shows. No speed is asserted."""

import pytest

from tests.docs.figures import assert_as_documented, number, tables


@pytest.mark.integration
@pytest.mark.parametrize(
    "module",
    ["loss", *(pytest.param(x, marks=pytest.mark.platforms) for x in ("patched_models", "ocr_page", "lora"))],
)
def test_a_benchmark_prints_its_documented_table(run_python, cpu_only, module):
    output = run_python("-m", f"tools.benchmarks.{module}", "--quick").stdout
    assert_as_documented(output, module.replace("_", "-"))


@pytest.mark.integration
@pytest.mark.platforms
def test_the_guards_take_part_of_a_step(run_python, cpu_only):
    (rows,) = tables(run_python("-m", "tools.benchmarks.guards", "--quick").stdout)
    assert [0 < number(row["Guards, %"]) < 100 for row in rows] == [True, True]
