"""The compile check, and the build for a Paddle with CUDA, for which the CPU wheel stands in."""

import os
import shutil

import paddle
import pytest

from paddle_fusion.native import build, loader
from tests.native.installed import compile_cxx
from tools.cuda_harness import SOURCES

pytestmark = pytest.mark.slow

# What the binding needs from a GPU build, and the CPU wheel lacks.
STREAM = """
namespace paddle {
struct Tensor { void* stream() const; };
void* Tensor::stream() const { return nullptr; }
}
"""

REBUILD = """
import paddle
paddle.is_compiled_with_cuda = lambda: True
import numpy as np
import paddle_fusion as pf
from paddle_fusion.native import custom_ops

with pf.use_backend("cpu"):
    y = pf.rms_norm(paddle.to_tensor([3.0, 4.0], place="cpu"), eps=0)
np.testing.assert_allclose(y.numpy(), [0.848528, 1.131371], rtol=1e-6)
print(custom_ops.cuda_failure())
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
def rebuild(cpu_wheel, run_python, tmp_path):
    """Imports the package under a Paddle that claims CUDA, and runs a CPU kernel. Returns the process."""
    return lambda **variables: run_python("-c", REBUILD, XDG_CACHE_HOME=str(tmp_path), **variables)


def test_kernels_and_binding_are_built_for_a_paddle_with_cuda(nvcc, rebuild, run_python, tmp_path):
    source, stream = tmp_path / "stream.cc", tmp_path / "libstream.so"
    source.write_text(STREAM)
    compile_cxx("-shared", "-fPIC", source, "-o", stream)
    first = rebuild(LD_PRELOAD=str(stream))
    assert first.stdout.strip() == "None", first.stdout
    (kernels,) = tmp_path.rglob(build.CUDA_KERNELS)
    assert all(f"-arch sm_{n} ".encode() in kernels.read_bytes() for n in (75, 80, 90))
    assert b"pf_cuda_norm_grad" in kernels.with_name(build.CUSTOM_OPS).read_bytes()

    # With no card to be seen, the real runtime refuses a launch, and the caller hears of it.
    launch = f"""
from tools.cuda_harness.interface import Array, Library, PenaltyArgs
Library({str(kernels)!r}).launch("penalty", PenaltyArgs(Array(), Array(), 1, 8, 0, 2.0), None)
"""
    refused = run_python("-c", launch, check=False, CUDA_VISIBLE_DEVICES="")
    assert "RuntimeError: pf_cuda_penalty: " in refused.stderr and "CUDA" in refused.stderr


def test_a_failed_cuda_compile_costs_only_the_cuda_kernels(rebuild, tmp_path):
    broken = tmp_path / "bin/nvcc"
    broken.parent.mkdir()
    broken.write_text("#!/bin/sh\necho unsupported GNU version >&2\nexit 1\n")
    broken.chmod(0o755)
    done = rebuild(PATH=f"{broken.parent}{os.pathsep}{os.environ['PATH']}")
    assert "the CUDA kernels were not built" in done.stdout and "unsupported GNU version" in done.stdout
    assert not list(tmp_path.rglob(build.CUDA_KERNELS))


@pytest.fixture
def builds(monkeypatch):
    """Whether each CMake build was for CUDA. None is run, and what is built for CUDA cannot be loaded."""
    recorded = []

    def record(project, folder, on_compile, **variables):
        recorded.append("PF_CUDA" in variables)
        for name in (build.CUSTOM_OPS, build.CUDA_KERNELS)[: 1 + recorded[-1]]:
            (folder / name).touch()

    def run(program, *arguments):
        if program != "nvcc":
            raise build.BuildError("undefined symbol: stream")

    monkeypatch.setattr(build, "cmake", record)
    monkeypatch.setattr(build, "_run", run)
    return recorded


@pytest.mark.parametrize(
    ("cuda", "rocm", "has_nvcc", "reason"),
    [
        (False, False, True, "this Paddle was built without CUDA"),
        (True, True, True, "this Paddle was built without CUDA"),
        (True, False, False, "nvcc is neither on PATH nor in"),
        (True, False, True, "undefined symbol: stream"),
    ],
)
def test_the_custom_ops_are_otherwise_the_plain_ones(
    builds, monkeypatch, tmp_path, cuda, rocm, has_nvcc, reason
):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: cuda)
    monkeypatch.setattr(paddle, "is_compiled_with_rocm", lambda: rocm)
    monkeypatch.setattr(paddle, "is_compiled_with_xpu", lambda: False)
    monkeypatch.setattr(shutil, "which", lambda name: name if has_nvcc else None)
    (tmp_path / build.CUDA_KERNELS).touch()  # from an earlier build
    build.build_custom_ops(SOURCES, loader.folder, tmp_path)
    assert reason in build.read_record(tmp_path / build.CUSTOM_OPS_RECORD)["cuda_failure"]
    assert (tmp_path / build.CUSTOM_OPS).exists() and not (tmp_path / build.CUDA_KERNELS).exists()
    assert builds == ([True, False] if "symbol" in reason else [False])
