"""The benchmark's entry point.

Spawned processes re-import a plain script but not a package's `__main__`, so the PyTorch process never
imports Paddle.
"""

from tools.benchmarks.generation import main

main()
