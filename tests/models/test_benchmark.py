import pytest


@pytest.mark.model
def test_the_page_benchmark_runs(run_python, cpu_only):
    pytest.importorskip("rapidfuzz")
    tables = run_python("-m", "tools.benchmarks.page", "--quick").stdout
    assert (tables.count("≥"), tables.count("≤")) == (2, 2)
    assert "| int8 | 192 |" in tables  # 164 million weights, and 1200 tokens of 23,040 bytes


@pytest.mark.slow
def test_the_experts_benchmark_runs(run_python, cpu_only):
    tables = run_python("-m", "tools.benchmarks.experts", "--quick").stdout
    assert (tables.count("| int8 arithmetic |"), tables.count("≤")) == (2, 4)
