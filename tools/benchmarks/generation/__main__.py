"""A spawned process imports a plain script again, but not this file, so PyTorch has no Paddle beside it."""

from tools.benchmarks.generation import main

main()
