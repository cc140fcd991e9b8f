"""PaddleOCR-VL 1.0, 1.5 and 1.6, which recognise one layout block of a page at its native resolution."""
