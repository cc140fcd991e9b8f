"""The thread setting and the environment variables."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import paddle_fusion as pf
from paddle_fusion.core import device, dispatch, threads
from paddle_fusion.native import loader

REPORT = """
import ctypes, json, pathlib, paddle, paddle_fusion as pf
from paddle_fusion.native import loader
intel = pathlib.Path(paddle.__file__).parent / "libs/libiomp5.so"
matmul_threads = ctypes.CDLL(str(intel)).omp_get_max_threads() if intel.exists() else pf.get_num_threads()
backend = pf.explain(pf.rms_norm, paddle.ones([2])).backend
print(json.dumps([pf.get_env_device(), backend, loader.isa(), pf.get_num_threads(), matmul_threads]))
"""
NAMES = [f"PADDLE_FUSION_{name}" for name in ("DEVICE", "BACKEND", "CPU_ISA", "NUM_THREADS")]


def test_the_variables_take_effect_on_import_in_any_letter_case(native, run_python):
    variables = dict(zip(NAMES, ("CPU", "Paddle", "Baseline", " 3 "), strict=True))
    assert json.loads(run_python("-c", REPORT, **variables).stdout) == ["cpu", "paddle", "baseline", 3, 3]


def test_empty_variables_leave_the_defaults(native, run_python):
    done = run_python("-c", REPORT, **dict.fromkeys(NAMES, ""), OMP_NUM_THREADS="2")
    assert json.loads(done.stdout) == ["cpu", "cpu", loader.supported_isas()[-1], 2, 2]


@pytest.mark.parametrize(
    ("name", "value", "apply", "expected"),
    [
        ("DEVICE", "tpu", device.apply_device_variable, "devices present are: cpu"),
        ("DEVICE", "cpu:x", device.apply_device_variable, "devices present are: cpu"),
        ("DEVICE", "cuda:99", device.apply_device_variable, "devices present are: cpu"),
        ("BACKEND", "native", dispatch.apply_backend_variable, "one of cpu, "),
        ("CPU_ISA", "sse9", loader.apply_isa_variable, "baseline, avx2, avx512"),
        *(
            ("NUM_THREADS", n, threads.apply_threads_variable, "from 1 to")
            for n in ("0", "-1", "2.5", "all", "9999")
        ),
    ],
)
def test_a_bad_variable_is_named_with_what_it_may_be(monkeypatch, name, value, apply, expected):
    monkeypatch.setenv(f"PADDLE_FUSION_{name}", value)
    with pytest.raises(ValueError, match=f"PADDLE_FUSION_{name} is '{value}'.*{expected}"):
        apply()


def test_the_thread_count_holds_in_every_python_thread(set_threads):
    set_threads(3)
    with ThreadPoolExecutor(1) as pool:
        assert pf.get_num_threads() == pool.submit(pf.get_num_threads).result() == 3


@pytest.mark.parametrize(
    ("n", "error"), [(0, ValueError), (10**6, ValueError), (2.0, TypeError), (True, TypeError)]
)
def test_a_bad_thread_count_changes_nothing(set_threads, n, error):
    set_threads(2)
    with pytest.raises(error, match=f"n is {n}"):
        set_threads(n)
    assert pf.get_num_threads() == 2
