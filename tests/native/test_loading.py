"""Importing with missing, damaged or foreign libraries rebuilds or falls back, and never crashes.

The compiler here is a script that hands over a sound binding. tests/release uses the real one.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest

from paddle_fusion.native import binding, toolchain
from tests.native.installed import Installed, finish

pytestmark = pytest.mark.usefixtures("native")

PROBE = """
import json, warnings, paddle
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import paddle_fusion as pf
    arguments = paddle.to_tensor([3.0, 4.0]), paddle.ones([2]), 0.0
    values = [pf.rms_norm_fused(*arguments, use_fast_ln=fast).tolist() for fast in (False, True)]
why = pf.explain(pf.rms_norm, *arguments)
warned = [str(warning.message) for warning in caught]
print(json.dumps({"values": values, "backend": why.backend, "rejected": why.rejected, "warnings": warned}))
"""

COMPILER = """#!/bin/sh
for target; do :; done
cp '{binding}' "$target"
case "$*" in *-shared*) sleep "${{LINK_SECONDS:-0}}"; echo >> '{log}' ;; esac
"""


def outcome(process):
    out, err = finish(process)
    report = json.loads(out)
    assert report["values"] == [pytest.approx([0.848528, 1.131371], abs=1e-6)] * 2
    return report | {"notices": [line for line in err.splitlines() if line.startswith("paddle_fusion:")]}


def truncate(library):
    os.truncate(library, library.stat().st_size // 3)


def record_for_another_paddle(library):
    record = toolchain.read_record(library.parent)
    toolchain.write_record(library.parent, record | {"paddle": "2.6.2-cpu-0123456789ab"})


def replace_with_another_library(library):
    shutil.copy(binding.KERNELS, library)


def garble_the_record(library):
    library.with_name(toolchain.RECORD).write_bytes(b'{"paddle": \xff')


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy whose binding was built for another Paddle. `builds()` counts the compiler's links."""
    copy, log, compiler = Installed(tmp_path), tmp_path / "log", tmp_path / "compiler"
    record_for_another_paddle(copy.binding)
    log.touch()
    compiler.write_text(COMPILER.format(binding=binding.safe_binding(), log=log))
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", f"env {compiler}")  # of two words, as "ccache c++" is
    copy.builds = lambda: len(log.read_text())
    return copy


@pytest.fixture
def safe_binding(package, monkeypatch):
    """The search for a binding alone, in this process, which saves starting Paddle."""
    monkeypatch.setattr(binding, "INSTALLED", package.native)
    monkeypatch.setenv("XDG_CACHE_HOME", str(package.cache))
    return binding.safe_binding


def test_two_processes_at_once_build_one_binding_with_one_notice(package):
    processes = [package.start("-c", PROBE, LINK_SECONDS=3) for _ in range(2)]
    first, second = map(outcome, processes)

    assert first["backend"] == second["backend"] == "cpu"
    assert first["warnings"] == second["warnings"] == []
    assert len(first["notices"] + second["notices"]) == package.builds() == 1


@pytest.mark.parametrize(
    "damage",
    [truncate, os.remove, record_for_another_paddle, replace_with_another_library, garble_the_record],
)
def test_a_damaged_cache_is_rebuilt(package, safe_binding, damage):
    cached = safe_binding()
    sound = cached.read_bytes()
    assert package.cache in cached.parents
    assert (safe_binding(), package.builds()) == (cached, 1)

    damage(cached)

    assert (safe_binding().read_bytes(), package.builds()) == (sound, 2)


def test_another_release_has_a_cache_of_its_own(package, safe_binding):
    first = safe_binding()
    with (package.sources / "args.h").open("a") as header:
        header.write("\n")
    assert safe_binding() != first


def test_a_failed_rebuild_falls_back_and_is_tried_again(package):
    report = outcome(package.start("-c", PROBE, CXX="sh -c 'echo out of disk >&2; exit 1'"))
    assert report["backend"] == "paddle"
    assert "out of disk" in report["rejected"]["cpu"]

    assert outcome(package.start("-c", PROBE))["backend"] == "cpu"


def test_with_no_compiler_a_truncated_cache_and_an_empty_fused_ln_the_fallback_answers(package, safe_binding):
    truncate(safe_binding())
    (package.folder / "fused_ln").mkdir()

    report = outcome(package.start("-c", PROBE, CXX="absent++"))

    assert report["backend"] == "paddle"
    assert "'absent++' was not found" in report["rejected"]["cpu"]
    assert len(report["warnings"]) == 1 and report["rejected"]["cpu"] in report["warnings"][0]


def test_a_truncated_kernel_library_falls_back(package):
    truncate(package.kernels)

    report = outcome(package.start("-c", PROBE))

    assert (report["backend"], len(report["warnings"])) == ("paddle", 1)
    assert "reinstall" in report["rejected"]["cpu"]


def test_a_binding_with_an_undefined_symbol_falls_back(package, monkeypatch):
    monkeypatch.delenv("CXX")
    source = package.folder / "other_abi.cc"
    source.write_text("void elsewhere(); void call() { elsewhere(); }")
    toolchain.run([*toolchain.default_compiler(), "-shared", "-fPIC", source, "-o", package.binding])
    toolchain.write_record(package.native, toolchain.binding_record(package.native, package.kernels))

    report = outcome(package.start("-c", PROBE))

    assert report["backend"] == "paddle"
    assert "undefined symbol" in report["rejected"]["cpu"]


def test_with_a_read_only_home_the_binding_is_built_in_a_temporary_folder(package):
    home, temporary = package.folder / "home", package.folder / "temporary"
    (home / ".cache/paddle/dataset").mkdir(parents=True)  # Paddle's own import needs it
    temporary.mkdir()
    # Root ignores permissions until it gives up this capability.
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    subprocess.run(["chmod", "-R", "a-w", home], check=True)

    report = outcome(
        package.start("-c", PROBE, prefix=prefix, HOME=home, XDG_CACHE_HOME="", TMPDIR=temporary)
    )

    assert (report["backend"], report["warnings"]) == ("cpu", [])
    assert str(temporary) in report["notices"][0]
    assert list(temporary.glob("paddle_fusion*")) == []


def test_importing_without_paddle_says_what_to_install(package):
    done = subprocess.run(
        [sys.executable, "-S", "-c", "import paddle_fusion"],
        cwd=package.folder,
        capture_output=True,
        text=True,
    )
    assert "ImportError" in done.stderr and "pip install paddlepaddle" in done.stderr
