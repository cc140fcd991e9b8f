"""Benchmarks PaddleOCR-VL on a whole page. Run `python -m tools.benchmarks.ocr_page --help`."""
