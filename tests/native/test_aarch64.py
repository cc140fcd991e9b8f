"""The kernels and matrix units on Arm. Needs Debian's g++-aarch64-linux-gnu and qemu-user, or their like."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from paddle_fusion.native import build
from tests.native.installed import ROOT, compile_cxx

COMPILER, EMULATOR, SYSTEM_ROOT = "aarch64-linux-gnu-g++", "qemu-aarch64", "/usr/aarch64-linux-gnu"


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def emulate(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("aarch64")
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

    def run(cpu, *arguments):
        command = [EMULATOR, "-cpu", cpu, "-L", SYSTEM_ROOT, driver, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_the_kernels_match_a_double_precision_reference(emulate):
    assert re.fullmatch(r"[1-9]\d\d+ passed, 0 failed\n", emulate("max"))


@pytest.mark.parametrize(
    ("cpu", "cap", "served"),
    [
        ("cortex-a53", "", "int8: none, bfloat16: none"),  # field case 44
        ("cortex-a53", "i8mm", "int8: none, bfloat16: none"),
        ("cortex-a76", "", "int8: dotprod, bfloat16: none"),
        ("max", "dotprod", "int8: dotprod, bfloat16: none"),
        ("max", "", "int8: i8mm, bfloat16: bfmmla"),
    ],
)
def test_each_cpu_multiplies_on_the_units_that_it_has(emulate, cpu, cap, served):
    assert re.fullmatch(served + r"\n[1-9]\d+ passed, 0 failed\n", emulate(cpu, cap))
