"""Importing with missing, damaged or foreign libraries rebuilds or falls back, and never crashes.

The custom ops' CMake project here is one that hands over a sound library. tests/release uses the real one.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest

from paddle_fusion.native import build, custom_ops, loader, locations
from tests.native.installed import ROOT, Installed, compile_cxx, finish

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("native")]

PROBE = """
import json, sys, warnings, paddle
def messages(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return [str(warning.message) for warning in caught if "paddle_fusion" in str(warning.message)]
def eager():
    global pf, arguments, values
    import paddle_fusion as pf
    arguments = paddle.to_tensor([3.0, 4.0], stop_gradient=False), paddle.ones([2]), 0.0
    values = [pf.rms_norm_fused(*arguments, use_fast_ln=fast).tolist() for fast in (False, True)]
    pf.rms_norm(*arguments).backward()
def normalise(x):
    return pf.rms_norm(x, eps=0.0)
def static():
    with pf.record_backends() as served, paddle.pir_utils.IrGuard():
        with paddle.static.program_guard(paddle.static.Program()):
            normalise(paddle.static.data("x", [2]))
    report["graph"] = next(iter(served))[1]
report = {"warnings": messages(eager)}
report["graph_warnings"] = messages(static)
why = pf.explain(pf.rms_norm, *arguments)
print(json.dumps(report | {"values": values, "backend": why.backend, "rejected": why.rejected}))
"""

PROJECT = """
cmake_minimum_required(VERSION 3.21)
project(handing_over LANGUAGES CXX)
add_custom_target(log ALL COMMAND sh -c "echo >> '{log}'; $ENV{{BUILD_STEP}}" VERBATIM)
install(FILES "{library}" DESTINATION .)
"""


def outcome(process):
    out, err = finish(process)
    report = json.loads(out)
    assert report["values"] == [pytest.approx([0.848528, 1.131371], abs=1e-6)] * 2
    return report | {"notices": [line for line in err.splitlines() if line.startswith("paddle_fusion:")]}


def truncate(library):
    os.truncate(library, library.stat().st_size // 3)


def record_for_another_paddle(library):
    path = library.with_name(build.CUSTOM_OPS_RECORD)
    build.write_record(path, build.read_record(path) | {"paddle": "2.6.2-cpu-0123456789ab"})


def replace_with_another_library(library):
    shutil.copy(loader.folder / build.KERNELS, library)


def garble_the_record(library):
    library.with_name(build.CUSTOM_OPS_RECORD).write_bytes(b'{"paddle": \xff')


@pytest.fixture
def package(tmp_path):
    """A copy whose custom ops were built for another Paddle. `builds()` counts their compiles."""
    copy, log = Installed(tmp_path), tmp_path / "log"
    record_for_another_paddle(copy.native / build.CUSTOM_OPS)
    log.touch()
    library = custom_ops.safe_folder(loader.folder) / build.CUSTOM_OPS
    (copy.sources / "bindings/paddle/CMakeLists.txt").write_text(PROJECT.format(library=library, log=log))
    copy.builds = lambda: len(log.read_text())
    return copy


@pytest.fixture
def safe_library(package, monkeypatch):
    """The search for the custom ops alone, in this process, which saves starting Paddle."""
    monkeypatch.setattr(locations, "SOURCES", package.sources)
    monkeypatch.setattr(locations, "IN_CHECKOUT", False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(package.cache))
    return lambda: custom_ops.safe_folder(package.native) / build.CUSTOM_OPS


def assert_native_and_quiet_until_a_graph_is_built(report, cause):
    assert (report["backend"], report["warnings"], report["graph"]) == ("cpu", [], "paddle")
    (warning,) = report["graph_warnings"]
    assert "the custom ops for Paddle" in warning and cause in warning


def test_two_processes_at_once_build_the_ops_once_with_one_notice(package):
    processes = [package.start("-c", PROBE, BUILD_STEP="sleep 3") for _ in range(2)]
    first, second = map(outcome, processes)

    assert first["backend"] == second["backend"] == first["graph"] == second["graph"] == "cpu"
    assert first["warnings"] == second["warnings"] == []
    assert len(first["notices"] + second["notices"]) == package.builds() == 1


@pytest.mark.parametrize(
    "damage",
    [truncate, os.remove, record_for_another_paddle, replace_with_another_library, garble_the_record],
)
def test_a_damaged_cache_is_rebuilt(package, safe_library, damage):
    cached = safe_library()
    sound = cached.read_bytes()
    assert package.cache in cached.parents
    assert (safe_library(), package.builds()) == (cached, 1)

    damage(cached)

    assert (safe_library().read_bytes(), package.builds()) == (sound, 2)


def test_another_release_has_a_cache_of_its_own(package, safe_library):
    first, path = safe_library(), package.native / build.KERNELS_RECORD
    build.write_record(path, build.read_record(path) | {"sources": "another"})
    assert safe_library() != first


def test_a_failed_compile_is_tried_again_only_when_asked(package, safe_library):
    report = outcome(package.start("-c", PROBE, BUILD_STEP="echo out of disk; exit 1"))
    assert_native_and_quiet_until_a_graph_is_built(report, "out of disk")

    with pytest.raises(build.BuildError, match=r"delete .*failure\.txt to try again"):
        safe_library()
    assert package.builds() == 1
    next(package.cache.rglob("failure.txt")).unlink()
    assert safe_library().exists()


def test_with_no_compiler_eager_calls_are_native_and_quiet(package, safe_library):
    truncate(safe_library())
    (package.folder / "fused_ln").mkdir()

    report = outcome(package.start("-c", PROBE, CXX="absent++"))

    assert_native_and_quiet_until_a_graph_is_built(report, "absent++")
    assert report["notices"] == []
    assert safe_library().exists()  # once there is one


@pytest.mark.parametrize("library", [build.KERNELS, build.MODULE])
def test_a_truncated_kernel_library_falls_back(package, library):
    truncate(package.native / library)

    report = outcome(package.start("-c", PROBE))

    assert (report["backend"], len(report["warnings"])) == ("paddle", 1)
    assert "reinstall" in report["rejected"]["cpu"]


def test_custom_ops_with_an_undefined_symbol_are_not_registered(package):
    source, native = package.folder / "other_abi.cc", package.native
    source.write_text("void elsewhere(); void call() { elsewhere(); }")
    compile_cxx("-shared", "-fPIC", source, "-o", native / build.CUSTOM_OPS)
    build.write_record(native / build.CUSTOM_OPS_RECORD, build.custom_ops_record(native, native))

    assert_native_and_quiet_until_a_graph_is_built(outcome(package.start("-c", PROBE)), "undefined symbol")


def test_with_a_read_only_home_the_ops_are_built_in_a_temporary_folder(package):
    home, temporary = package.folder / "home", package.folder / "temporary"
    (home / ".cache/paddle/dataset").mkdir(parents=True)  # Paddle's own import needs it
    temporary.mkdir()
    # Root ignores permissions until it gives up this capability.
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    subprocess.run(["chmod", "-R", "a-w", home], check=True)

    variables = {"HOME": home, "XDG_CACHE_HOME": "", "TMPDIR": temporary, "CCACHE_DISABLE": 1}
    report = outcome(package.start("-c", PROBE, prefix=prefix, **variables))

    assert (report["graph"], report["warnings"]) == ("cpu", [])
    assert str(temporary) in report["notices"][0]
    assert list(temporary.glob("paddle_fusion*")) == []


@pytest.fixture
def checkout(tmp_path):
    """The repository's layout, as an editable install has built it."""
    copy = Installed(tmp_path / "checkout")
    copy.sources = copy.sources.rename(copy.folder / "custom_ops")
    return copy


def change_a_kernel(checkout):
    with (checkout.sources / "cpu/ops/norm.cc").open("a") as source:
        source.write("\n")


def test_an_editable_install_says_when_its_sources_have_changed(checkout):
    assert outcome(checkout.start("-c", PROBE))["warnings"] == []
    change_a_kernel(checkout)
    (warning,) = outcome(checkout.start("-c", PROBE))["warnings"]
    assert "last changed" in warning and "pip install -e ." in warning


def test_a_checkout_that_hides_an_install_uses_its_kernels_or_names_the_cause(checkout, tmp_path):
    site = Installed(tmp_path / "site").folder
    (site / "paddle_fusion-0.dist-info").mkdir()
    (site / "paddle_fusion-0.dist-info/METADATA").write_text("Name: paddle_fusion\nVersion: 0\n")
    for built in (*checkout.native.glob("*.so"), *checkout.native.glob("*.json")):
        built.unlink()

    report = outcome(checkout.start("-c", PROBE, PYTHONPATH=site))
    assert (report["backend"], report["graph"], report["warnings"]) == ("cpu", "cpu", [])

    change_a_kernel(checkout)
    report = outcome(checkout.start("-c", PROBE, PYTHONPATH=site))
    (warning,) = report["warnings"]
    assert report["backend"] == "paddle"
    assert f"hides the install in {site}" in warning and "compiler" not in warning


def test_the_module_takes_nothing_from_paddle():
    sources = [ROOT / "custom_ops" / folder for folder in ("api", "cpu", "bindings/python")]
    texts = [path.read_text() for folder in sources for path in folder.rglob("*") if path.is_file()]
    assert len(texts) > 50 and not any('#include "paddle/' in text for text in texts)
    for library in (build.MODULE, build.KERNELS):
        command = ["nm", "--dynamic", "--undefined-only", "--demangle", loader.folder / library]
        needed = subprocess.check_output(command, text=True)
        assert "operator new" in needed
        assert not any(namespace in needed for namespace in ("paddle::", "phi::", "common::", "egr::"))


def test_importing_without_paddle_says_what_to_install(package):
    done = subprocess.run(
        [sys.executable, "-S", "-c", "import paddle_fusion"],
        cwd=package.folder,
        capture_output=True,
        text=True,
    )
    assert "ImportError" in done.stderr and "pip install paddlepaddle" in done.stderr
