"""Batched generation beside llama.cpp and a release: `python -m tools.benchmarks.page`."""
