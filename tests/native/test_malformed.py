"""Both bindings can be called directly, past the public functions' validation."""

import json

import pytest

from tests.native.signatures import custom_ops

pytestmark = pytest.mark.usefixtures("native")

ROUNDS = 300

UNDER_A_CAP = """
import json, resource, time
import paddle, paddle_fusion as pf

def ones(*shape):
    return paddle.ones(shape)

tall, labels = ones(2**23, 1), paddle.zeros([2**23], "int64")
calls = {
    "output": lambda: pf.nn.FusedLinear(ones(1, 2**12))(tall),
    "scratch": lambda: pf.linear_cross_entropy(tall, ones(1, 1000), labels),
    "cache": lambda: pf.nn.KVCache(1, 8, 128, capacity=2**23),
    "copy of a view": lambda: pf.rms_norm(paddle.as_strided(tall, [2**23, 2**12], [1, 0])),
}
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30,) * 2)
report = {}
for name, call in calls.items():
    start = time.process_time()
    try:
        call()
    except MemoryError:
        report[name] = time.process_time() - start
report["afterwards"] = pf.linear_cross_entropy(ones(3, 1), ones(1, 1000), labels[:3]).exp().item()
print(json.dumps(report))
"""


@pytest.mark.slow
def test_spoilt_arguments_raise_and_never_crash(run_python):
    done = run_python("-m", "tests.native.mutate", ROUNDS, check=False)

    assert done.returncode == 0, done.stderr[-4000:]
    report = json.loads(done.stdout)
    in_module = {name.removeprefix("paddle_fusion_") for name in custom_ops()} | {"pack", "unpack"}
    in_module |= {"paged_write", "sample", "decoder_step", "moe_route", "moe_experts"}
    in_module |= {"normed_append_attention", "transposed_cross_entropy"}
    assert set(report) == set(custom_ops()) | in_module
    assert {name: op["accepted"] for name, op in report.items() if op["accepted"]} == {}
    assert all(ROUNDS / 10 < op["refused"] < ROUNDS for op in report.values()), report


SOFTMAX_UNDER_A_CAP = """
import resource
import numpy as np, paddle, paddle_fusion as pf

pf.set_num_threads(2)
pf.masked_softmax_(paddle.randn([64, 4096]))  # starts the threads
given = np.random.default_rng(0).standard_normal((2, 2_200_000), "float32")
right = np.exp(given) / np.exp(given).sum(1, keepdims=True)
for spare_mib in (0, 4, 12, 20, 28, 36, 400):
    x = paddle.to_tensor(given)
    in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (spare_mib << 20), -1))
    try:
        expected = right
        pf.masked_softmax_(x)
    except MemoryError:
        expected = given
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    np.testing.assert_allclose(x.numpy(), expected, rtol=1e-4)
    print("right" if expected is right else "untouched")
"""


@pytest.mark.slow
def test_softmax_in_place_is_right_or_untouched_when_memory_runs_out(run_python):
    done = run_python("-c", SOFTMAX_UNDER_A_CAP, MALLOC_MMAP_THRESHOLD_="65536", MALLOC_ARENA_MAX="1")
    assert set(done.stdout.split()) == {"right", "untouched"}


@pytest.mark.slow
def test_an_impossible_allocation_is_a_memory_error(run_python):
    report = json.loads(run_python("-c", UNDER_A_CAP).stdout)

    assert report.pop("afterwards") == pytest.approx(1000, rel=1e-4)
    assert list(report) == ["output", "scratch", "cache", "copy of a view"]
    assert max(report.values()) < 10  # processor seconds; each job would take minutes
