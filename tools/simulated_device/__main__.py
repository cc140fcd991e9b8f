"""Runs a Python module or script on a simulated device.

python -m tools.simulated_device npu -m paddle_fusion check

SIMULATED_NPU_ATTENTION=A, B or C picks a generation of `flash_attention_npu`, and D one that no backend
knows. SIMULATED_OLD_GCU_ROPE=1 gives the GCU's RoPE no head size. SIMULATED_MISSING_OP names a custom op
that the plugin leaves out.
"""

from __future__ import annotations

import argparse
import os
import runpy
import sys

from tools.simulated_device.devices import DEVICES


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.simulated_device",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("device", type=str.lower, choices=DEVICES)
    parser.add_argument("program", nargs=argparse.REMAINDER, help="-m MODULE or SCRIPT, and its arguments")
    options = parser.parse_args()
    if options.program in ([], ["-m"]):
        parser.error("expected -m MODULE or a script after the device")

    if os.environ.get("SIMULATED_DEVICE") != options.device:
        # Building imports Paddle, which looks for plugins only once: start again with the folder set.
        caller = dict(os.environ)
        os.environ.pop("PADDLE_FUSION_DEVICE", None)
        from tools.simulated_device.build import variables

        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], caller | variables(options.device))

    from tools.simulated_device.stand_ins import install

    install(DEVICES[options.device])
    if options.program[0] == "-m":
        sys.argv = options.program[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = options.program
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
