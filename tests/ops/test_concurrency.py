"""Python threads and forked processes."""

from concurrent.futures import ThreadPoolExecutor

import paddle
import pytest

from paddle_fusion.testing.cases import CASES
from paddle_fusion.testing.verify import call, inputs_of, to_array

FORK = """
import paddle, paddle_fusion as pf
pf.set_num_threads(2)
x, q = paddle.randn([4096, 1024]).round(), paddle.randn([1, 300, 4, 32])

def work():
    return [y.numpy().tobytes() for y in (pf.rms_norm(x), pf.attention(q, q, q), x[:256] @ x[:1024])]

expected = work()
if (child := os.fork()) == 0:
    signal.alarm(30)
    os._exit(int(work() != expected))
print(os.waitpid(child, 0)[1], work() == expected)
"""


def test_calls_from_several_threads_give_what_one_thread_gets(set_threads):
    set_threads(2)
    place = paddle.get_device()

    def run(case):
        paddle.set_device(place)
        return [to_array(y).tobytes() for y in call(case, inputs_of(case, "float32"))]

    jobs = [case for case in CASES if case.label in ("model", "many-rows", "tiles", "decode-long")]
    expected = [run(case) for case in jobs]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, jobs * 4)) == expected * 4


@pytest.mark.parametrize("first", ["", "import joblib"])  # which stops Intel's OpenMP restarting in a child
def test_a_child_forked_after_threaded_work_gets_the_same_results(native, run_python, monkeypatch, first):
    monkeypatch.delenv("KMP_INIT_AT_FORK", raising=False)
    assert run_python("-c", f"import os, signal\n{first}{FORK}").stdout.split() == ["0", "True"]
