"""Benchmarks granite-docling, with its real weights, against llama.cpp.

    python -m tools.benchmarks.page [--llama BIN --gguf MODEL --projector MMPROJ]

PADDLE_FUSION_CPU_ISA=avx2 limits our kernels to AVX2; compare that with a llama.cpp built for AVX2 alone. The
benchmark needs Linux and the extras `examples` and `bench`. llama.cpp is skipped if it is not given.

Build llama.cpp with -DGGML_NATIVE=ON. On a CPU with AMX, do not use GCC 12, which drops the stores to the AMX
tile configuration. llama.cpp's convert_hf_to_gguf.py makes MODEL (--outtype q8_0) and MMPROJ (--mmproj; try
each type, and pass the fastest). llama.cpp is run with and without flash attention, and the better figure is
reported.
"""

from __future__ import annotations

import argparse
import logging
from importlib import import_module
from pathlib import Path

import paddle_fusion as pf
from tools.benchmarks.tables import print_machine, print_units

PARTS = ("commands", "decoding", "speculation")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    add(
        "--pdf",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="read the first page of each; default: one of our own",
    )
    add("--llama", type=Path, metavar="BIN", help="the folder of llama-mtmd-cli and llama-batched-bench")
    add("--gguf", type=Path, metavar="MODEL")
    add("--projector", type=Path, metavar="MMPROJ")
    add("--threads", type=int, default=2, metavar="N")
    add("--rounds", type=int, default=3, metavar="N")
    add("--quick", action="store_true", help="a few tokens and one round, to prove that it runs")
    options = parser.parse_args()
    if options.llama and not (options.gguf and options.projector):
        parser.error("--llama needs --gguf and --projector")
    options.rounds = 1 if options.quick else options.rounds
    logging.disable(logging.INFO)  # Paddle turns on every library's log
    pf.set_num_threads(options.threads)

    print_machine()
    print_units()
    for part in options.only:
        import_module(f"{__package__}.{part}").report(options)


if __name__ == "__main__":
    main()
