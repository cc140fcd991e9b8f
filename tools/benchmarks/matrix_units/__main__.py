"""Benchmarks bfloat16 and int8 arithmetic against our float32, PyTorch, OpenVINO and ONNX Runtime.

    python -m tools.benchmarks.matrix_units [--only linears rows attention tower] [--threads 1 2]

It needs Linux, PyTorch and the extras `examples` and `bench`. For OpenVINO, install `openvino` and `nncf`;
both run without `openvino-telemetry`. A library that is not installed is reported and skipped.
"""

from __future__ import annotations

import argparse
import logging
import os
from importlib import import_module

import paddle

from paddle_fusion.native import loader
from tools.benchmarks.matrix_units.race import Settings
from tools.benchmarks.tables import print_machine, print_units

PARTS = ("linears", "rows", "attention", "tower")
PEERS_ON_AVX2 = {
    **dict.fromkeys(("ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS", "FBGEMM_ENABLE_INSTRUCTIONS"), "AVX2"),
    "ATEN_CPU_CAPABILITY": "avx2",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    add(
        "--isa",
        metavar="NAME",
        help="cap our instruction set; avx2 caps the peers too, and others leave them out",
    )
    add("--threads", nargs="+", type=int, default=[1, 2], metavar="N")
    add("--quick", action="store_true", help="small sizes and one round, to prove that it runs")
    options = parser.parse_args()
    logging.disable(logging.INFO)  # Paddle turns on every library's log
    if options.isa:
        loader.set_isa(options.isa)

    print_machine()
    print_units()
    if options.isa == "avx2":
        os.environ |= PEERS_ON_AVX2
    settings = Settings(options.threads, options.quick, peers=options.isa in (None, "avx2"))
    with paddle.no_grad():
        for part in options.only:
            import_module(f"{__package__}.{part}").report(settings)


if __name__ == "__main__":
    main()
