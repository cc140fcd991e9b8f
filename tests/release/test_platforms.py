"""The wheel of each platform, as far as Linux on x86-64 can prove it. `.ci/platforms` has what this needs."""

import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from tests.release.commands import assert_generates, assert_native, check
from tests.release.environments import Environment, Windows, conda_python, install_for, run

pytestmark = [pytest.mark.platforms, pytest.mark.usefixtures("cpu_only")]

TOOLCHAIN = """
set(CMAKE_SYSTEM_NAME {system})
set(CMAKE_SYSTEM_PROCESSOR {processor})
set(CMAKE_CXX_COMPILER "{compiler}")
"""
# Zig spells two of Apple's flags differently.
COMPILER = """#!/bin/bash
set -- "${{@/#-march=armv8.2-a/-mcpu=apple_m1}}"
exec "{zig}" c++ -target {target} "${{@/#-bundle/-dynamiclib}}"
"""


def cross_wheel(repository, folder, platform, system, target, **variables):
    """Builds with Zig's Clang. `variables` are CMake's, and override those that setup.py finds."""
    import ziglang

    zig, processor = Path(ziglang.__file__).with_name("zig"), target.partition("-")[0]
    (compiler := folder / "c++").write_text(COMPILER.format(zig=zig, target=target))
    compiler.chmod(0o755)
    toolchain = TOOLCHAIN.format(system=system, processor=processor, compiler=compiler)
    toolchain += "".join(f'set({name} "{x}" CACHE PATH "" FORCE)\n' for name, x in variables.items())
    (folder / "toolchain.cmake").write_text(toolchain)
    cross = {"_PYTHON_HOST_PLATFORM": platform, "CMAKE_TOOLCHAIN_FILE": str(folder / "toolchain.cmake")}
    source = shutil.copytree(repository, folder / "source")
    build = sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source
    done = run(*build, cwd=folder, environment=os.environ | cross)
    assert "were not built" not in done.stdout + done.stderr, done.stderr[-6000:]
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def manylinux_wheel(distributions, tmp_path_factory):
    import tomllib

    folder, (wheel,) = tmp_path_factory.mktemp("manylinux"), distributions.glob("*.whl")
    settings = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    repair = settings["tool"]["cibuildwheel"]["linux"]["repair-wheel-command"]
    run("sh", "-c", repair.format(dest_dir=folder, wheel=wheel), cwd=folder)
    return next(folder.glob("*-cp310-abi3-manylinux_*_x86_64.whl"))


@pytest.mark.parametrize("version", ["3.10", "3.13"])  # Paddle 3.3's oldest and newest
def test_the_linux_wheel_needs_no_compiler(manylinux_wheel, tmp_path, version):
    python = conda_python(tmp_path / "conda", version) / "bin/python"
    environment = Environment(tmp_path / "environment", python)
    environment.install(f"{manylinux_wheel}[cpu]")
    bare = {"PATH": str(environment.folder / "bin"), "CXX": "absent++"}

    report, _, said = check(environment, **bare)

    assert_native(report)
    assert report["versions"]["python"].startswith(f"{version}.")
    assert (report["custom_ops_failure"], said) == (None, [])
    assert_generates(environment, **bare)


@pytest.fixture(scope="module")
def windows(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    windows = Windows(folder / "python")
    python = {
        "PF_PYTHON_INCLUDE": windows.folder / "include",
        "PF_PYTHON_LIBRARY": windows.folder / "libs/python3.lib",
    }
    wheel = cross_wheel(repository, folder, "win-amd64", "Windows", "x86_64-windows-gnu", **python)
    windows.install(f"{wheel}[cpu,test]")
    return windows


def test_the_windows_wheel_runs_under_wine(windows):
    report, _, said = check(windows)
    assert_native(report)
    assert report["platform"].startswith("Windows") and said == []
    assert_generates(windows)


def test_the_windows_kernels_pass_their_tests_under_wine(windows, repository):
    """Left out are those that read /proc, or need the custom ops."""
    shutil.copy(repository / "pyproject.toml", windows.folder)
    for name in ("tests", "tools"):
        shutil.copytree(repository / name, windows.folder / name, dirs_exist_ok=True)
    names = ("cases", "matrix_units", "properties", "packing", "errors")
    done = windows.run(
        "pytest",
        "-q",
        *(f"tests/ops/test_{x}.py" for x in names),
        "tests/engine",
        "-k",
        "not (endurance or memory or exported)",
    )
    assert " passed" in done.stdout


def test_the_macos_wheel_compiles(repository, tmp_path):
    install_for("macosx_11_0_arm64", tmp_path / "site", "--no-deps", "paddlepaddle")
    variables = {"PF_PADDLE_ROOT": tmp_path / "site/paddle", "CMAKE_INSTALL_NAME_TOOL": shutil.which("true")}
    wheel = cross_wheel(
        repository, tmp_path, "macosx-11.0-arm64", "Darwin", "aarch64-macos.11.0", **variables
    )

    arm64_mach_o = bytes.fromhex("cffaedfe0c000001")
    names = "libpaddle_fusion_kernels.dylib", "_kernels.abi3.so", "libpaddle_fusion_ops.so"
    kernels, *others = (zipfile.ZipFile(wheel).read(f"paddle_fusion/native/{name}") for name in names)
    assert all(library.startswith(arm64_mach_o) for library in (kernels, *others))
    assert all(symbol in kernels for symbol in (b"kDotprodInt8", b"kI8mmInt8", b"kBfmmlaBFloat16"))
