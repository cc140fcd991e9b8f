"""Compiles the two native libraries. `setup.py` loads this file by path, so it imports no sibling.

The kernel library knows nothing of Paddle. The binding is tied to the C++ ABI of one Paddle build.
"""

from __future__ import annotations

import hashlib
import json
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

KERNELS = "libpaddle_fusion_kernels.so"
BINDING = "libpaddle_fusion_binding.so"
RECORD = "build.json"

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
        [*base, *(f"-DPF_HAS_{isa.upper()}" for isa in isa_flags), sources / "cpu/runtime.cc"]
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


def build_binding(sources: Path, kernels: Path, target: Path) -> None:
    """Compiles the binding for the installed Paddle. Load `kernels` before it: it has no rpath."""
    compiler, (compile_flags, link_flags) = default_compiler(), paddle_flags()
    command: list[str | Path] = [
        *compiler,
        *_COMMON_FLAGS,
        "-O1",
        *compile_flags,
        f"-I{sources}",
        sources / "bindings/ops.cc",
    ]
    _build(target, [command], compiler, [kernels, *link_flags])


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
    return {"paddle": paddle_identity(), "kernels": digest(kernels), "binding": digest(folder / BINDING)}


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
