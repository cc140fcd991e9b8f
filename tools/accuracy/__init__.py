"""Measures the accuracy lost to bfloat16 and int8 on real weights: `python -m tools.accuracy`."""
