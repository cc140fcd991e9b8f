"""The baseline kernels on Arm. Needs Debian's g++-aarch64-linux-gnu and qemu-user, or their like."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from paddle_fusion.native import toolchain
from tests.native.installed import ROOT

COMPILER, EMULATOR, SYSTEM_ROOT = "aarch64-linux-gnu-g++", "qemu-aarch64", "/usr/aarch64-linux-gnu"


@pytest.mark.slow
def test_the_kernels_match_a_double_precision_reference_under_qemu(tmp_path):
    if missing := [tool for tool in (COMPILER, EMULATOR) if not shutil.which(tool)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"not installed: {missing}")
    sources, kernels, driver = ROOT / "custom_ops", tmp_path / toolchain.KERNELS, tmp_path / "driver"
    toolchain.build_kernels(sources, kernels, compiler=[COMPILER], isa_flags={"baseline": []})
    inputs = [f"-I{sources}", Path(__file__).with_name("driver.cc"), kernels]
    toolchain.run([COMPILER, "-std=c++17", "-O1", *inputs, "-Wl,-rpath,$ORIGIN", "-o", driver])

    done = subprocess.run([EMULATOR, "-L", SYSTEM_ROOT, driver], capture_output=True, text=True, timeout=900)

    assert done.returncode == 0, done.stdout + done.stderr
    assert re.fullmatch(r"[1-9]\d\d+ passed, 0 failed\n", done.stdout)
