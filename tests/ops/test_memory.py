"""Peak memory, measured in a new process that hands every large block back to the system."""

import json

import pytest


@pytest.fixture
def peaks(cpu_only, run_python):
    def measure(*jobs):
        done = run_python("-m", "tests.ops.memory_probe", *jobs, MALLOC_MMAP_THRESHOLD_="65536")
        return json.loads(done.stdout)

    return measure


def test_native_memory_is_linear_and_does_not_grow_with_calls(native, peaks):
    limits = {f"cpu:{job}:8192": 16 for job in ("infer", "train", "packed", "compiled")}  # scores: 256 MiB
    limits["cpu:loss:1024,65536"] = 32  # logits: 256 MiB
    limits["cpu:infer:4884,16,72"] = 64 + 21.5  # the output is 21.5 MiB; scores would be 1.4 GiB
    limits["cpu:delta_rule:4096"] = 40  # a state for each token: 256 MiB
    limits["cpu:repeat:100000"] = 1
    assert {job: peak for job, peak in peaks(*limits).items() if peak > limits[job]} == {}


@pytest.mark.slow
def test_the_fallbacks_memory_does_not_follow_the_scores(peaks):
    """Doubling the length adds 48 MiB of scores; more words add 64 MiB of logits."""
    pairs = [(f"paddle:{job}:2048", f"paddle:{job}:4096") for job in ("infer", "train", "packed", "compiled")]
    pairs.append(("paddle:loss:1024,16384", "paddle:loss:1024,32768"))
    found = peaks(*(job for pair in pairs for job in pair), "paddle:infer:2304,16,72")  # scores: 324 MiB
    assert all(found[large] - found[small] < 24 for small, large in pairs), found
    assert max(found.values()) < 256, found
