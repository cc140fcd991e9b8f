"""Fixtures for every test. `PADDLE_FUSION_DEVICE=npu pytest` runs the same tests on that device."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.native import loader

ROOT = Path(__file__).parents[1]
ON_CPU = pf.get_env_device() == "cpu"
BACKENDS = ("paddle", "cpu" if ON_CPU else "auto")


def pytest_configure():
    """Tests and their child processes take one thread unless they ask for more: several may run at once."""
    if not os.environ.get("PADDLE_FUSION_NUM_THREADS"):
        os.environ["PADDLE_FUSION_NUM_THREADS"] = "1"
        pf.set_num_threads(1)


def pytest_collection_finish():
    """What has been imported stays, so no collection needs to walk it."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)  # the libraries' models, which tests import later, are many objects too


@pytest.fixture
def cpu_only():
    if not ON_CPU:
        pytest.skip("only for the CPU")


@pytest.fixture
def native(cpu_only):
    """The test needs the `cpu` backend, whose absence CI does not accept."""
    if failure := loader.failure():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no native backend: {failure}")


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Forces each backend in turn. On an accelerator, "auto" lets its kernels serve what they can."""
    if request.param == "cpu":
        request.getfixturevalue("native")
    if request.param == "auto":
        yield request.param
    else:
        with pf.use_backend(request.param):
            yield request.param


@pytest.fixture
def set_isa(native):
    yield loader.set_isa
    loader.apply_isa_variable()


@pytest.fixture
def set_threads():
    before = pf.get_num_threads()
    yield pf.set_num_threads
    pf.set_num_threads(before)


@pytest.fixture
def seeded():
    paddle.seed(0)


@pytest.fixture(scope="session")
def run_python():
    """Runs Python with these arguments and extra variables in a new process, from the repository's root."""

    def run(*arguments, check=True, **variables):
        command = [sys.executable, *map(str, arguments)]
        environment = os.environ | variables
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    return run
