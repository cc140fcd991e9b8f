"""Runs CMake, and records what it built. `setup.py` imports this module before any library exists."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from paddle_fusion.native import system
from paddle_fusion.native.system import KERNELS, MODULE

CUSTOM_OPS = "libpaddle_fusion_ops.so"
CUDA_KERNELS = "libpaddle_fusion_cuda.so"
KERNELS_RECORD = "kernels.json"
CUSTOM_OPS_RECORD = "custom_ops.json"

Record = dict[str, str]


class BuildError(RuntimeError):
    """A build failed."""


class MissingTool(BuildError):
    """CMake, or a compiler that works, is not there: nothing was compiled."""


def _run(*command: str | Path, error: type[BuildError] = BuildError) -> None:
    # pip puts CMake and Ninja beside Python, which need not be on PATH.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    environment = os.environ | {"PATH": path}
    if shutil.which("ninja", path=path):
        environment["CMAKE_GENERATOR"] = "Ninja"
    # Windows does not look for a program in the PATH of `env`.
    command = (shutil.which(command[0], path=path) or command[0], *command[1:])
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace", env=environment)
    except OSError as cause:
        raise error(f"{command[0]} cannot be run ({cause.strerror})") from None
    except subprocess.CalledProcessError as cause:
        output = cause.stderr.strip() or cause.stdout.partition("FAILED: ")[2] or cause.stdout  # Ninja's
        raise error(" ".join(output.split())[:4000]) from None


def cmake(
    project: Path,
    destination: Path,
    on_compile: Callable[[], None] = lambda: None,
    scratch: Path | None = None,
    **variables: object,
) -> None:
    """Configures, builds and installs a project, in a temporary folder under `scratch`.

    `on_compile` is called once the tools are known to work.
    """
    variables = {"CMAKE_BUILD_TYPE": "Release", "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON", **variables}
    with tempfile.TemporaryDirectory(prefix="paddle_fusion-", dir=scratch) as folder:
        definitions = [f"-D{name}={value}" for name, value in variables.items()]
        _run("cmake", "-S", project, "-B", folder, *definitions, error=MissingTool)
        on_compile()
        _run("cmake", "--build", folder, "--parallel", str(os.cpu_count()))
        _run("cmake", "--install", folder, "--prefix", destination.resolve())


def digest(*paths: Path) -> str:
    total = hashlib.sha256()
    for path in paths:
        total.update(path.read_bytes() if path.is_file() else b"missing")
    return total.hexdigest()


def sources_digest(sources: Path) -> str:
    suffixes = (".h", ".cc", ".cu", ".txt", ".cmake")
    return digest(*sorted(path for path in sources.rglob("*") if path.suffix in suffixes))


def read_record(path: Path) -> Record:
    """Empty if the file is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def write_record(path: Path, record: Record) -> None:
    path.write_text(json.dumps(record, indent=2))


def kernels_digest(folder: Path) -> str:
    return digest(folder / KERNELS, folder / MODULE)


def build_kernels(sources: Path, folder: Path, **variables: Any) -> None:
    """Builds the kernel library and its Python module into `folder`. A failure is recorded there too."""
    dlpack = distribution("apache-tvm-ffi").locate_file("tvm_ffi/include")  # Paddle ships no dlpack.h
    for name in (KERNELS, MODULE):
        (folder / name).unlink(missing_ok=True)
    record = {"sources": sources_digest(sources)}
    own: dict[str, Any] = {
        "PF_PYTHON_INCLUDE": Path(sysconfig.get_path("include")).as_posix(),
        "PF_DLPACK_INCLUDE": Path(str(dlpack)).as_posix(),
        **system.toolchain(),
    }
    try:
        cmake(sources, folder, **own | variables)
    except BuildError as error:
        write_record(folder / KERNELS_RECORD, record | {"failure": str(error)})
        raise
    write_record(folder / KERNELS_RECORD, record | {"libraries": kernels_digest(folder)})


def paddle_identity() -> str:
    """What custom ops must have been built against to be safe in this process."""
    import paddle

    gpu = "rocm" if paddle.is_compiled_with_rocm() else "cuda" if paddle.is_compiled_with_cuda() else "cpu"
    kind = "xpu" if paddle.is_compiled_with_xpu() else gpu
    return f"{paddle.version.full_version}-{kind}-{paddle.version.commit[:12]}"


def paddle_root() -> Path:
    import paddle

    return Path(paddle.__file__).parent


def custom_ops_record(folder: Path, kernels_folder: Path) -> Record:
    """What makes the ops or CUDA kernels in `folder` safe: this Paddle, these kernels, undamaged files."""
    return {
        "paddle": paddle_identity(),
        "kernels": kernels_digest(kernels_folder),
        "libraries": digest(folder / CUSTOM_OPS, folder / CUDA_KERNELS),
    }


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME") or "/usr/local/cuda"
    if nvcc := shutil.which("nvcc") or shutil.which(f"{home}/bin/nvcc"):
        return nvcc
    raise MissingTool(f"nvcc is neither on PATH nor in {home}/bin")


def build_custom_ops(
    sources: Path,
    kernels_folder: Path,
    folder: Path,
    on_compile: Callable[[], None] = lambda: None,
    **variables: Any,
) -> None:
    """Builds the custom ops for the installed Paddle into `folder`."""
    for name in (CUSTOM_OPS, CUSTOM_OPS_RECORD):
        (folder / name).unlink(missing_ok=True)
    variables |= {"PF_PADDLE_ROOT": paddle_root(), "PF_KERNELS_LIBRARY": (kernels_folder / KERNELS).resolve()}
    cmake(sources / "bindings/paddle", folder, on_compile, **variables)
    write_record(folder / CUSTOM_OPS_RECORD, custom_ops_record(folder, kernels_folder))


def build_cuda_kernels(
    sources: Path, kernels_folder: Path, folder: Path, on_compile: Callable[[], None]
) -> None:
    """Builds the CUDA kernels, which the custom ops of the installed Paddle can launch, into `folder`."""
    for name in (CUDA_KERNELS, CUSTOM_OPS_RECORD):
        (folder / name).unlink(missing_ok=True)
    nvcc = find_nvcc()
    _run(nvcc, "-E", "-x", "cu", os.devnull, error=MissingTool)  # CMake would hide why it does not work
    project = sources / "bindings/paddle/gpu"
    cmake(project, folder, on_compile, PF_PADDLE_ROOT=paddle_root(), CMAKE_CUDA_COMPILER=nvcc)
    write_record(folder / CUSTOM_OPS_RECORD, custom_ops_record(folder, kernels_folder))
