"""PaddleOCR-VL 1.0, 1.5 and 1.6, which read one block of a page at its own resolution."""
