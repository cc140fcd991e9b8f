"""Compiles the native libraries. `setup.py` loads this file by path, so it imports no sibling.

The kernel libraries know nothing of Paddle. The binding is tied to the C++ ABI of one Paddle build.
"""

from __future__ import annotations

import hashlib
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

KERNELS = "libpaddle_fusion_kernels.so"
BINDING = "libpaddle_fusion_binding.so"
RECORD = "build.json"
CUDA_KERNELS = "libpaddle_fusion_cuda.so"
CUDA_FAILURE = "cuda_failure.txt"

CUDA_ARCHITECTURES = (75, 80, 90)

ISA_FLAGS = {
    "baseline": [],
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "avx512": ["-mavx2", "-mfma", "-mf16c", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
}
_COMMON_FLAGS = ["-std=c++17", "-fPIC", "-Wno-psabi"]
# No -ffast-math: NaN and infinity must propagate.
_KERNEL_FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden", "-Wall"]


class BuildError(RuntimeError):
    """The compiler is missing, or it failed."""


def default_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def run(command: Sequence[str | Path]) -> None:
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"the compiler {str(command[0])!r} cannot be run ({error.strerror})") from None
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{command[0]} failed: {error.stderr.strip()[:4000]}") from None


def _build(
    target: Path,
    compile_commands: Sequence[Sequence[str | Path]],
    linker: Sequence[str],
    link_flags: Sequence[str | Path],
) -> None:
    """Compiles in parallel and links; `target` appears whole or not at all."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [Path(folder, f"{i}.o") for i in range(len(compile_commands))]
        list(
            pool.map(
                run,
                [[*command, "-c", "-o", obj] for command, obj in zip(compile_commands, objects, strict=True)],
            )
        )
        run([*linker, *objects, *link_flags, "-shared", "-o", Path(folder, target.name)])
        Path(folder, target.name).replace(target)


def build_kernels(
    sources: Path,
    target: Path,
    *,
    compiler: Sequence[str] | None = None,
    isa_flags: dict[str, list[str]] | None = None,
    extra_flags: Sequence[str] = (),
) -> None:
    """Compiles the kernels once per instruction set, each into its own namespace."""
    compiler = compiler or default_compiler()
    if isa_flags is None:
        isa_flags = ISA_FLAGS if platform.machine() == "x86_64" else {"baseline": []}
    base = [*compiler, *_COMMON_FLAGS, *_KERNEL_FLAGS, *extra_flags, f"-I{sources}"]
    # The linker keeps the first copy of a shared inline function, so the baseline's objects lead.
    commands: list[list[str | Path]] = [
        [*base, *(f"-DPF_HAS_{isa.upper()}" for isa in isa_flags), sources / "cpu" / name]
        for name in ("runtime.cc", "memory.cc")
    ]
    commands += [
        [*base, *flags, f"-DPF_ISA={isa}", sources / "cpu/kernels.cc"] for isa, flags in isa_flags.items()
    ]
    _build(target, commands, compiler, [*extra_flags, "-pthread", f"-Wl,-soname,{KERNELS}"])


def paddle_identity() -> str:
    """What a binding must have been built against to be safe in this process."""
    import paddle

    gpu = "rocm" if paddle.is_compiled_with_rocm() else "cuda" if paddle.is_compiled_with_cuda() else "cpu"
    kind = "xpu" if paddle.is_compiled_with_xpu() else gpu
    return f"{paddle.version.full_version}-{kind}-{paddle.version.commit[:12]}"


def paddle_flags() -> tuple[list[str], list[str]]:
    """The (compile, link) flags of a custom op for the installed Paddle."""
    import paddle

    root = Path(paddle.__file__).parent
    libraries = [
        root / "base/libpaddle.so",
        *(root / "libs" / name for name in ("libphi.so", "libphi_core.so", "libcommon.so")),
    ]
    link = [flag for path in libraries if path.exists() for flag in (f"-L{path.parent}", f"-l:{path.name}")]
    return [
        "-DPADDLE_NO_PYTHON",
        "-isystem",
        f"{root}/include",
        "-isystem",
        f"{root}/include/third_party",
    ], link


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME") or "/usr/local/cuda"
    if nvcc := shutil.which("nvcc") or shutil.which(f"{home}/bin/nvcc"):
        return nvcc
    raise BuildError(f"nvcc is neither on PATH nor in {home}/bin")


def _nvcc() -> list[str]:
    return [find_nvcc(), "-std=c++17", "-Xcompiler=-fPIC,-Wno-psabi"]


def build_cuda_kernels(
    sources: Path, target: Path, architectures: Sequence[int] = CUDA_ARCHITECTURES
) -> None:
    """Machine code for each architecture, and the last one's PTX for later cards. The runtime is static."""
    codes = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in architectures]
    codes.append(f"-gencode=arch=compute_{architectures[-1]},code=compute_{architectures[-1]}")
    flags = ["-O3", *codes, "-Xcompiler=-fvisibility=hidden", f"-I{sources}"]
    link_flags = [codes[0], f"-Xlinker=-soname={CUDA_KERNELS},--exclude-libs=ALL"]
    _build(target, [[*_nvcc(), *flags, sources / "cuda/kernels.cu"]], [find_nvcc()], link_flags)


def _compile_binding(compiler: Sequence[str], sources: Path, target: Path, *libraries: str | Path) -> None:
    compile_flags, link_flags = paddle_flags()
    command: list[str | Path] = [
        *compiler,
        "-O2",
        *compile_flags,
        f"-I{sources}",
        sources / "bindings/ops.cc",
    ]
    _build(target, [command], default_compiler(), [*libraries, *link_flags])


def _build_cuda_binding(sources: Path, kernels: Path, target: Path) -> None:
    cuda = target.with_name(CUDA_KERNELS)
    build_cuda_kernels(sources, cuda)
    # nvcc passes a .cc file on to the host compiler, with the CUDA headers that Paddle's then include.
    # Those would take __NVCC__ to mean that device code is being compiled.
    compiler = [*_nvcc(), "-U__NVCC__", "-DPADDLE_WITH_CUDA"]
    _compile_binding(compiler, sources, target, kernels, cuda, "-Wl,-rpath,$ORIGIN")
    # Loading registers the ops for good, so another process tries it.
    load = "import ctypes, os, paddle, sys; [ctypes.CDLL(path, os.RTLD_NOW) for path in sys.argv[1:]]"
    run([sys.executable, "-c", load, kernels.resolve(), target.resolve()])


def build_binding(sources: Path, kernels: Path, target: Path) -> None:
    """Compiles the binding for the installed Paddle. Load `kernels` before it: it has no rpath to them.

    For a Paddle with CUDA, the CUDA kernels go beside it. If they fail, it serves the CPU alone.
    """
    cuda, failure = target.with_name(CUDA_KERNELS), target.with_name(CUDA_FAILURE)
    cuda.unlink(missing_ok=True)
    failure.unlink(missing_ok=True)
    if "-cuda-" in paddle_identity():
        try:
            return _build_cuda_binding(sources, kernels, target)
        except BuildError as error:
            cuda.unlink(missing_ok=True)
            target.parent.mkdir(parents=True, exist_ok=True)
            failure.write_text(str(error), encoding="utf-8")
    _compile_binding([*default_compiler(), *_COMMON_FLAGS], sources, target, kernels)


def cuda_failure(folder: Path) -> str | None:
    """Why the binding in `folder` launches no CUDA kernels; None if it does."""
    if (folder / CUDA_KERNELS).exists():
        return None
    if not (folder / CUDA_FAILURE).exists():
        return "this Paddle was built without CUDA"
    cause = (folder / CUDA_FAILURE).read_text(encoding="utf-8")
    return f"the CUDA kernels were not built: {cause}; delete {folder / BINDING} to try again"


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else "missing"


def read_record(folder: Path) -> dict[str, str]:
    """What the libraries in `folder` were built for; empty if that is not known."""
    try:
        return dict(json.loads((folder / RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def write_record(folder: Path, record: dict[str, str]) -> None:
    (folder / RECORD).write_text(json.dumps(record, indent=2))


def binding_record(folder: Path, kernels: Path) -> dict[str, str]:
    """What makes a binding safe to load: this Paddle, these kernels, and an undamaged file."""
    record = {"paddle": paddle_identity(), "kernels": digest(kernels), "binding": digest(folder / BINDING)}
    if (folder / CUDA_KERNELS).exists():
        record["cuda"] = digest(folder / CUDA_KERNELS)
    return record


def build_all(sources: Path, folder: Path) -> str | None:
    """Builds both libraries into `folder`. A failure is recorded there, and returned."""
    record: dict[str, str] = {}
    for name in (KERNELS, BINDING):
        (folder / name).unlink(missing_ok=True)
    try:
        build_kernels(sources, folder / KERNELS)
        record = {"kernels": digest(folder / KERNELS)}
        build_binding(sources, folder / KERNELS, folder / BINDING)
        record = binding_record(folder, folder / KERNELS)
    except BuildError as error:
        record["failure"] = str(error)
    write_record(folder, record)
    return record.get("failure")
