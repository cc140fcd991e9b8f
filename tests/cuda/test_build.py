"""The compile check, and the build for a Paddle with CUDA, for which the CPU wheel stands in."""

import os
import re

import paddle
import pytest

from paddle_fusion.native import build, custom_ops
from tests.native.installed import compile_cxx

pytestmark = pytest.mark.slow

# What the binding needs from a GPU build, and a CPU wheel may lack.
STREAM = """
namespace paddle {
struct Tensor { void* stream() const; };
void* Tensor::stream() const { return nullptr; }
}
"""

# Prints why `cuda`, asked for by name, does not serve.
NAME_CUDA = """
import paddle
import paddle_fusion as pf
from paddle_fusion.backends import cuda
from paddle_fusion.core import dispatch

x = paddle.to_tensor([3.0, 4.0], place="cpu")
assert abs(pf.rms_norm(x, eps=0).tolist()[0] - 0.848528) < 1e-6
paddle.is_compiled_with_cuda = lambda: True
dispatch.device_of, cuda.capability_of = lambda _: "gpu", lambda _: (9, 0)
try:
    with pf.use_backend("cuda"):
        pf.explain(pf.rms_norm, x)
except ValueError as refusal:
    print(refusal)
"""

PLAIN_IMPORT = """
import paddle
paddle.is_compiled_with_cuda = lambda: True
from paddle_fusion.native import custom_ops
assert custom_ops.failure() is None
"""

# A CUDA library whose trial goes as $REFUSAL says.
STAND_IN = """
#include <cstdlib>
extern "C" const char* pf_cuda_trial() { return std::getenv("REFUSAL"); }
extern "C" void pf_run_on_gpu() {}
"""
WITH_STAND_IN = """
import ctypes, pathlib, sys
from paddle_fusion.native import custom_ops
custom_ops._cached = lambda *_: pathlib.Path(sys.argv[1])
{}
runner = ctypes.c_void_p.in_dll(custom_ops._ops, "_ZN2pf9custom_op10gpu_runnerE")
print("connected" if runner else "not connected")
"""


@pytest.fixture
def nvcc():
    try:
        return build.find_nvcc()
    except build.BuildError as absence:
        pytest.skip(str(absence))


@pytest.fixture
def cpu_wheel(native):
    if paddle.is_compiled_with_cuda() or paddle.is_compiled_with_xpu():
        pytest.skip("only for Paddle's CPU wheel")


@pytest.fixture
def python(cpu_wheel, run_python, tmp_path):
    """Runs a script with an empty cache of its own, and returns what it printed."""
    return lambda *script, **variables: (
        run_python("-c", *script, XDG_CACHE_HOME=str(tmp_path), **variables).stdout
    )


def shared_library(path, code):
    path.with_suffix(".cc").write_text(code)
    compile_cxx("-shared", "-fPIC", path.with_suffix(".cc"), "-o", path)
    return str(path)


def test_the_kernels_are_built_with_no_spill_and_the_trial_finds_no_card(nvcc, python, tmp_path):
    stream = shared_library(tmp_path / "libstream.so", STREAM)
    launcher, report = tmp_path / "launcher", tmp_path / "report"
    launcher.write_text(f'#!/bin/sh\nexec "$@" --resource-usage 2>>"{report}"\n')
    launcher.chmod(0o755)
    variables = {"LD_PRELOAD": stream, "CUDA_VISIBLE_DEVICES": ""}
    refusal = python(NAME_CUDA, **variables, CMAKE_CUDA_COMPILER_LAUNCHER=str(launcher))

    usage = report.read_text()
    assert set(re.findall(r"decode_kernel\S* for 'sm_(\d+)'", usage)) == {"75", "80", "90"}, usage[-4000:]
    frames = re.findall(r"Function properties for (\S+)\s+(.*)", usage)  # stack and spills, in bytes
    assert any("decode_kernel" in name for name, _ in frames)
    assert [(name, frame) for name, frame in frames if re.search("[1-9]", frame)] == []

    assert re.search("backend 'cuda' cannot: a trial kernel did not run: .*CUDA", refusal), refusal
    (kernels,) = tmp_path.rglob(build.CUDA_KERNELS)
    assert all(f"-arch sm_{n} ".encode() in kernels.read_bytes() for n in (75, 80, 90))

    built_at = kernels.stat().st_mtime_ns
    assert python(NAME_CUDA, **variables) == refusal
    assert kernels.stat().st_mtime_ns == built_at


def test_the_ops_get_the_kernels_only_after_a_good_trial(python, tmp_path):
    shared_library(tmp_path / build.CUDA_KERNELS, STAND_IN)
    script = WITH_STAND_IN.format(NAME_CUDA)
    assert python(script, tmp_path) == "connected\n"
    assert python(script, tmp_path, REFUSAL="an old driver").endswith("an old driver\nnot connected\n")


def test_kernels_with_an_undefined_symbol_are_not_used(python, tmp_path):
    shared_library(tmp_path / build.CUDA_KERNELS, STAND_IN + "void elsewhere(); void call() { elsewhere(); }")
    assert re.search("undefined symbol.*\nnot connected", python(WITH_STAND_IN.format(NAME_CUDA), tmp_path))


def test_nvcc_runs_when_cuda_is_named_and_not_on_import(python, tmp_path):
    broken, ran = tmp_path / "bin/nvcc", tmp_path / "ran"
    broken.parent.mkdir()
    broken.write_text(f"#!/bin/sh\ntouch {ran}\necho unsupported GNU version >&2\nexit 1\n")
    broken.chmod(0o755)
    path = f"{broken.parent}{os.pathsep}{os.environ['PATH']}"

    python(PLAIN_IMPORT, PATH=path)
    assert not ran.exists()

    assert re.search("the CUDA kernels are missing: .*unsupported GNU version", python(NAME_CUDA, PATH=path))
    assert ran.exists() and not list(tmp_path.rglob(build.CUDA_KERNELS))


@pytest.mark.parametrize(
    ("cuda", "rocm", "reason"),
    [
        (False, False, "this Paddle was built without CUDA"),
        (True, True, "this Paddle was built without CUDA"),
        (True, False, "nvcc is neither on PATH nor in"),
    ],
)
def test_it_says_why_there_are_no_kernels(cpu_wheel, monkeypatch, tmp_path, cuda, rocm, reason):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: cuda)
    monkeypatch.setattr(paddle, "is_compiled_with_rocm", lambda: rocm)
    for variable in ("PATH", "CUDA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert reason in custom_ops.cuda_failure.__wrapped__()
