"""The benchmarks print what docs/performance.md shows. No speed is asserted."""

import pytest

from tests.docs.figures import assert_as_documented


@pytest.mark.integration
@pytest.mark.parametrize(
    ("module", "sections"),
    [
        ("patched_models", ["patched-models"]),
        ("ocr_page", ["ocr-page", "ocr-profile"]),
        ("lora", ["lora"]),
        ("loss", ["loss"]),
    ],
)
def test_a_benchmark_prints_its_documented_tables(run_python, cpu_only, module, sections):
    assert_as_documented(run_python("-m", f"tools.benchmarks.{module}", "--quick").stdout, *sections)
