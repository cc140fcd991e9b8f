"""The baseline kernels on Arm. Needs Debian's g++-aarch64-linux-gnu and qemu-user, or their like."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from paddle_fusion.native import build
from tests.native.installed import ROOT, compile_cxx

COMPILER, EMULATOR, SYSTEM_ROOT = "aarch64-linux-gnu-g++", "qemu-aarch64", "/usr/aarch64-linux-gnu"


@pytest.mark.slow
def test_the_kernels_match_a_double_precision_reference_under_qemu(tmp_path):
    if missing := [tool for tool in (COMPILER, EMULATOR) if not shutil.which(tool)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"not installed: {missing}")
    sources, driver = ROOT / "custom_ops", tmp_path / "driver"
    cross = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": COMPILER,
    }
    build.cmake(sources / "cpu", tmp_path, **cross)
    inputs = [f"-I{sources}", *Path(__file__).parent.glob("driver*.cc"), tmp_path / build.KERNELS]
    compile_cxx(
        "-std=c++17", "-O1", "-pthread", *inputs, "-Wl,-rpath,$ORIGIN", "-o", driver, compiler=COMPILER
    )

    done = subprocess.run([EMULATOR, "-L", SYSTEM_ROOT, driver], capture_output=True, text=True, timeout=900)

    assert done.returncode == 0, done.stdout + done.stderr
    assert re.fullmatch(r"[1-9]\d\d+ passed, 0 failed\n", done.stdout)
