"""A whole PaddleOCR-VL page. Run `python -m tools.benchmarks.ocr_page --help`."""
