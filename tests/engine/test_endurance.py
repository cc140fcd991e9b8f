"""An engine that lives long: many requests, cancellations, and a shortage of memory."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from paddle_fusion.core.dispatch import forget_decisions
from tests.engine.tiny import tiny_engine, varied_requests
from tools.benchmarks.memory import resident_mib

# The address space is capped, so that every allocator, Paddle's and the kernels', really runs out.
OUT_OF_MEMORY = """
import json, resource
from paddle_fusion.engine import Request
from paddle_fusion.native import loader
from tests.engine.tiny import tiny_engine, varied_requests
from tools.benchmarks.memory import resident_mib

engine = tiny_engine(cache_tokens=2**16, chunk_size=2**16, batch_size=2000)
requests, many = varied_requests(6), [Request([i % 50] * 30, max_new_tokens=2) for i in range(2000)]
expected, outcomes = [x.tokens for x in engine.generate(requests)], []
for spare_mib in (4, 12, 24):
    loader.release_free_memory()
    resource.setrlimit(resource.RLIMIT_AS, (int((resident_mib("VmSize") + spare_mib) * 2**20), -1))
    try:
        engine.generate(many)
    except (MemoryError, SystemError) as error:  # the second is Python 3.11's, if it has no room for a frame
        assert isinstance(error, MemoryError) or str(error) == "error return without exception set"
        outcomes.append("raised")
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    outcomes += [engine.pages_in_use, [x.tokens for x in engine.generate(requests)] == expected]
print(json.dumps(outcomes))
"""

ENDURANCE = """
import json
from tests.engine.test_endurance import endure
print(json.dumps(endure()))
"""


def serve(engine, requests, expected, count, seed):
    """Keeps six requests going, and cancels a quarter of them after a random number of steps."""
    random, live, cancelled = np.random.default_rng(seed), [], 0
    while count or live:
        while count and len(live) < 6:
            index, count = random.integers(len(requests)), count - 1
            live.append((index, engine.submit(requests[index])))
        engine.step()
        if random.random() < 0.2:
            engine.cancel(live[random.integers(len(live))][1])
        for index, answer in [entry for entry in live if entry[1].finish]:
            whole = answer.finish != "cancelled"
            assert answer.tokens == expected[index][: None if whole else len(answer.tokens)]
            live, cancelled = [entry for entry in live if entry[1] is not answer], cancelled + (not whole)
    return cancelled


def endure():
    engine = tiny_engine(cache_tokens=512, page_size=8, chunk_size=48, batch_size=8)
    requests = varied_requests(150, longest=120)
    expected = [answer.tokens for answer in engine.generate(requests)]

    def from_two_threads(count, seed):
        jobs = [pool.submit(serve, engine, requests, expected, count // 2, seed + i) for i in range(2)]
        cancelled = sum(job.result() for job in jobs)
        forget_decisions()  # dispatch keeps a bounded number
        gc.collect()
        return cancelled, len(gc.get_objects()), resident_mib("VmRSS")

    with ThreadPoolExecutor(2) as pool:
        _, objects, mib = from_two_threads(2000, 0)  # until the heap has settled
        cancelled, objects_after, mib_after = from_two_threads(2000, 2)
    return cancelled, engine.pages_in_use, objects_after - objects, mib_after - mib


@pytest.mark.slow
def test_2000_requests_from_two_threads_leave_nothing_behind(native, run_python):
    cancelled, pages, new_objects, new_mib = json.loads(run_python("-c", ENDURANCE).stdout)
    assert cancelled > 100 and pages == 0
    assert new_objects < 500 and new_mib < 4


@pytest.mark.slow
def test_running_out_of_memory_raises_and_the_engine_goes_on(native, run_python):
    done = run_python("-c", OUT_OF_MEMORY, MALLOC_MMAP_THRESHOLD_="65536", MALLOC_ARENA_MAX="1")
    assert json.loads(done.stdout) == ["raised", 0, True] * 3
