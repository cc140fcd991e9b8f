"""Builds the CUDA kernels, checks them on a GPU against the float64 reference, and times them.

Needs nvcc, NumPy and a CUDA build of PyTorch; not Paddle. Exits 1 on a wrong result, and 2 if it cannot run.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from cuda_harness import SOURCES, cases
from cuda_harness.checks import CHECKS
from cuda_harness.interface import Library


def cannot_run(reason: str) -> NoReturn:
    print(f"check_cuda: {reason}", file=sys.stderr)
    sys.exit(2)


if find_spec("torch") is None:
    cannot_run("no GPU can be reached, since PyTorch is not installed")

import torch  # noqa: E402
from cuda_harness.timing import COPY_SHARE, Stopwatch  # noqa: E402


class TorchMemory:
    def __init__(self, device: str, stream: int | None) -> None:
        self.device, self.stream = device, stream

    def upload(self, data: np.ndarray) -> tuple[int, Any]:
        owner = torch.from_numpy(data).to(self.device, copy=True)
        return owner.data_ptr(), owner

    def download(self, owner: Any) -> np.ndarray:
        return owner.cpu().numpy()


def check(library: Library, memory: TorchMemory) -> bool:
    failed = 0
    for name, run in CHECKS.items():
        for dtype in cases.DTYPES:
            try:
                faults = run(library, memory, dtype)
            except RuntimeError as error:  # after a fault on the device, nothing more can run
                print(f"FAILED {name} in {dtype}: {error}")
                return False
            if faults:
                failed += 1
                print(f"FAILED {name} in {dtype}: {'; '.join(faults)}")
    total = len(CHECKS) * len(cases.DTYPES)
    print(f"{total - failed} of {total} checks against the float64 reference passed", flush=True)
    return not failed


def report_timings(stopwatch: Stopwatch, dtype: str) -> bool:
    """Prints a Markdown table, and returns whether every result agreed with PyTorch's."""
    print(f"\nTargets: {COPY_SHARE:.0%} of the copy's bandwidth, and no slower than torch.compile.")
    print("For attention, PyTorch runs scaled_dot_product_attention on unpaged keys and values.\n")
    print(f"| {dtype} | ours, us | eager, us | torch.compile, us | copy, us | of its bandwidth | targets |")
    print("|---" * 7 + "|")
    agreed = True
    for timing in stopwatch.timings(dtype):
        times = [f"{timing.seconds[name] * 1e6:.1f}" for name in ("ours", "eager", "compiled", "copy")]
        share, verdict = "-", "none"
        if timing.copy_share is not None:
            share, verdict = f"{timing.copy_share:.0%}", "met" if timing.meets_targets else "missed"
        cells = [timing.name, *times, share, verdict if timing.agrees else "WRONG RESULT"]
        print(f"| {' | '.join(cells)} |", flush=True)
        agreed &= timing.agrees
    return agreed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", type=str.lower, choices=cases.DTYPES, default="bfloat16", help="to time")
    parser.add_argument("--no-timing", action="store_true", help="only check, as under compute-sanitizer")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        cannot_run(f"no GPU was found by PyTorch {torch.__version__}")
    major, minor = torch.cuda.get_device_capability()
    print(f"{torch.cuda.get_device_name()}, sm_{major}{minor}, PyTorch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        path, source = Path(folder, "kernels.so"), SOURCES / "cuda/kernels.cu"
        flags = ["-std=c++17", "-O3", f"-arch=sm_{major}{minor}", "-shared", "-Xcompiler=-fPIC"]
        try:
            subprocess.run(["nvcc", *flags, f"-I{SOURCES}", str(source), "-o", str(path)], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            cannot_run(f"nvcc did not build the kernels: {error}")
        library = Library(path)

    stream = torch.cuda.Stream()  # not the default one, so that a launch on another would be out of order
    with torch.cuda.stream(stream):
        if not check(library, TorchMemory("cuda", stream.cuda_stream)):
            return 1
        if options.no_timing:
            return 0
        stopwatch = Stopwatch(library, "cuda", stream.cuda_stream, 256 << 20)
        return 0 if report_timings(stopwatch, options.dtype) else 1


if __name__ == "__main__":
    sys.exit(main())
