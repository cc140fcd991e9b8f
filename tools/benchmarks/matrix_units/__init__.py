"""Benchmarks of bfloat16 and int8 arithmetic: `python -m tools.benchmarks.matrix_units`."""
