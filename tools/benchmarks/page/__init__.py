"""Benchmarks page conversion against llama.cpp: `python -m tools.benchmarks.page`."""

MODEL = "ibm-granite/granite-docling-258M"
PROMPT = "Convert this page to docling."
FLASH_ATTENTION = ("on", "off")  # llama.cpp's modes
