"""Every x86 matrix unit, compiled from its own source over plain C++ in place of its instructions."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.native.installed import ROOT, compile_cxx

pytestmark = pytest.mark.slow

HERE, CPU = Path(__file__).parent, ROOT / "custom_ops/cpu"
UNITS = ("avx2", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx")


@pytest.fixture(scope="module")
def run_units(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand_in")
    common = [
        "-std=c++17",
        "-O1",
        "-Wno-psabi",
        f"-I{CPU.parent}",
        "-DPF_TARGET=baseline",
        "-DPF_HAS_BASELINE",
    ]
    common += [f"-DPF_HAS_UNIT_{unit.upper()}" for unit in UNITS]
    plain = [CPU / "target.cc", *CPU.glob("ops/**/*.cc"), *CPU.glob("gemm/**/*.cc"), *HERE.glob("driver*.cc")]
    plain += [path for path in CPU.glob("runtime/*.cc") if path.name != "features.cc"]
    over_stand_in = [HERE / "stand_in/features.cc", *(CPU / f"units/{unit}.cc" for unit in UNITS)]

    def compile_object(index, source):
        extra = [f"-I{HERE / 'stand_in'}"] if source in over_stand_in else []
        compile_cxx(*common, *extra, "-c", source, "-o", folder / f"{index}.o")

    sources = plain + over_stand_in
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_object, range(len(sources)), sources))
    compile_cxx(*folder.glob("*.o"), "-pthread", "-o", folder / "driver")

    def run(cap, **variables):
        done = subprocess.run(
            [folder / "driver", cap], env=os.environ | variables, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.splitlines()[0]

    return run


@pytest.mark.parametrize(
    ("cap", "served"),
    [
        ("avx2", "int8: avx2, bfloat16: none"),
        ("avx_vnni", "int8: avx_vnni, bfloat16: none"),
        ("avx512_bf16", "int8: avx512_vnni, bfloat16: avx512_bf16"),
        ("amx", "int8: amx, bfloat16: amx"),
    ],
)
def test_each_unit_multiplies(run_units, cap, served):
    assert run_units(cap) == served


@pytest.mark.parametrize("state", ["denied", "faulty"])
def test_the_next_unit_serves_where_amx_does_not_work(run_units, state):
    assert run_units("amx", STAND_IN_AMX=state) == "int8: avx512_vnni, bfloat16: avx512_bf16"
