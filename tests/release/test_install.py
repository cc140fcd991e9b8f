"""Every way to install, each into a fresh environment. These tests download Paddle."""

import json
import shutil
import tarfile
import zipfile

import pytest

from paddle_fusion.native import build
from tests.release.commands import assert_generates, assert_native, check
from tests.release.environments import run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cpu_only")]

RECORDS = (build.KERNELS_RECORD, build.CUSTOM_OPS_RECORD)
A_FEW = ("--operator", "rms_norm", "attention", "linear")  # the wheel, of the same sources, runs them all


def test_the_wheel_holds_the_package_its_libraries_and_their_sources(wheel, repository):
    names = set(zipfile.ZipFile(wheel).namelist())

    def files(folder):
        return set(run("git", "ls-files", folder, cwd=repository).stdout.splitlines())

    built = {build.KERNELS, build.MODULE, build.CUSTOM_OPS, *RECORDS, *files("custom_ops")}
    expected = files("paddle_fusion") | {f"paddle_fusion/native/{name}" for name in built}
    assert {name for name in names if ".dist-info/" not in name} == expected
    assert "paddle_fusion/py.typed" in names
    assert "-cp310-abi3-linux_" in wheel.name


def test_the_sdist_holds_nothing_compiled(sdist):
    with tarfile.open(sdist) as archive:
        assert [name for name in archive.getnames() if name.endswith((".so", ".o", *RECORDS))] == []


@pytest.mark.parametrize("paddle", ["3.0.0", pytest.param("3.2.2", marks=pytest.mark.platforms), "3.3.1"])
def test_one_wheel_serves_each_paddle_with_no_compiler(environment, wheel, paddle):
    record = json.loads(zipfile.ZipFile(wheel).read(f"paddle_fusion/native/{build.CUSTOM_OPS_RECORD}"))
    is_the_wheels_own = record["paddle"].startswith(f"{paddle}-")
    if is_the_wheels_own:
        environment.copy_paddle()
    environment.install(wheel, f"paddlepaddle=={paddle}")

    report, _, said = check(environment, CXX="absent++")

    assert_native(report)
    assert (report["versions"]["paddle"], said) == (paddle, [])
    assert (report["custom_ops_failure"] is None) == is_the_wheels_own
    assert_generates(environment, CXX="absent++")

    # With a compiler, the custom ops are built once, and then serve without it.
    for compiler, notices in (({}, 0 if is_the_wheels_own else 1), ({"CXX": "absent++"}, 0)):
        done = environment.run("paddle-fusion", "info", "--json", **compiler)
        assert json.loads(done.stdout)["custom_ops_failure"] is None
        assert done.stderr.count(f"building the custom ops for Paddle {paddle}") == notices


@pytest.mark.platforms  # the wheel above is built from it
def test_the_sdist_installs(environment, sdist):
    environment.copy_paddle()
    environment.install(f"{shutil.copy(sdist, environment.folder)}[cpu]")  # pip caches builds by path
    assert_native(check(environment, *A_FEW)[0])
    assert_generates(environment)


@pytest.mark.platforms  # pip builds it as it builds the wheel
def test_a_git_url_installs(environment, repository):
    environment.copy_paddle()
    environment.install(f"git+{repository.as_uri()}", "paddlepaddle")
    assert_native(check(environment, *A_FEW)[0])
    assert_generates(environment)


def test_with_no_compiler_it_installs_and_falls_back_with_one_warning(environment, sdist):
    environment.copy_paddle()
    environment.install(f"{shutil.copy(sdist, environment.folder)}[cpu]", CXX="absent++")

    report, backends, said = check(environment, *A_FEW, CXX="absent++")

    assert backends == {"paddle"}
    assert "absent++" in report["native_failure"]
    assert len(said) == 1 and report["native_failure"] in said[0]
