import pytest


@pytest.mark.integration
def test_the_benchmark_runs(run_python, cpu_only):
    table = run_python("-m", "tools.benchmarks.patched_models", "--quick").stdout
    assert table.count("≥") == 8
    assert table.count("| Patched, int8 weights |") == 2  # the crop, and `patch` itself


@pytest.mark.integration
def test_the_page_benchmark_runs(run_python, cpu_only):
    table = run_python("-m", "tools.benchmarks.ocr_page", "--quick").stdout
    assert table.count("| int8 arithmetic |") == 2 and "serial share" in table


@pytest.mark.integration
def test_the_lora_benchmark_runs(run_python, cpu_only):
    assert "Stock ÷ patched" in run_python("-m", "tools.benchmarks.lora", "--quick").stdout
