"""The benchmarks print what docs/performance.md shows. No speed is asserted."""

import pytest

from tests.docs.figures import assert_sound, number, tables


@pytest.mark.model
def test_the_page_benchmark_counts_the_bytes_that_a_token_reads(run_python, cpu_only):
    pytest.importorskip("matplotlib", reason="needs the extra `bench`")
    output = run_python("-m", "tools.benchmarks.page", "--quick").stdout
    (page,), _, reading, batches, (guessing, _) = tables(output)
    assert number(guessing["Tokens a step"]) >= 1
    assert number(page["Whole command, s"]) > number(page["First token, s"]) > 0
    assert [row["Rows"] for row in batches] == ["1", "4", "12", "20"]
    # 164 million weights, and 1200 tokens of 23,040 bytes
    assert [number(row["MB a token"]) for row in reading] == pytest.approx([355.5, 192], abs=1)
    for row in reading:
        share = number(row["MB a token"]) * number(row["Tokens/s"]) / number(row["Read limit, GB/s"]) / 1000
        assert number(row["Share"]) == pytest.approx(share, rel=0.05, abs=0.01)


@pytest.mark.platforms
def test_the_experts_benchmark_prints_sound_figures(run_python, cpu_only):
    assert_sound(run_python("-m", "tools.benchmarks.experts", "--quick").stdout)


@pytest.mark.slow
def test_the_server_and_the_library_do_the_same_work(run_python, cpu_only):
    ((server, library),) = tables(run_python("-m", "tools.benchmarks.server", "--quick").stdout)
    assert number(server["Tokens"]) == number(library["Tokens"]) > 20 * (144 + 75)
