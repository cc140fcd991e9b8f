"""The threads that serve where Paddle has no OpenMP runtime, as on Windows and macOS."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from paddle_fusion.native import system
from tests.native.installed import ROOT, compile_cxx

pytestmark = pytest.mark.usefixtures("native")

WITHOUT_OPENMP = """
import json, os, time, paddle, paddle_fusion as pf
from paddle_fusion.native import loader, system
x, q = paddle.randn([4096, 1024]), paddle.randn([1, 300, 4, 32])

def work():
    return [y.numpy().tobytes() for y in (pf.rms_norm(x), pf.attention(q, q, q))]

expected = work()
system.paddles_openmp = lambda _: None
loader._start_threads(loader.kernels)
before = len(os.listdir("/proc/self/task"))
loader.kernels.set_num_threads(3)
same, started = work() == expected, len(os.listdir("/proc/self/task")) - before
if (child := os.fork()) == 0:
    os._exit(int(work() != expected or len(os.listdir("/proc/self/task")) != 3))
status = os.waitpid(child, 0)[1]
time.sleep(0.5)
states = [open(f"/proc/self/task/{n}/stat").read().split()[2] for n in os.listdir("/proc/self/task")]
print(json.dumps([started, same, status, states.count("R")]))
"""


def test_they_give_the_same_bits_survive_a_fork_and_sleep_when_idle(run_python):
    done = run_python("-c", WITHOUT_OPENMP, PADDLE_FUSION_NUM_THREADS="1")
    started, same, child_status, running = json.loads(done.stdout)
    assert (started, same, child_status, running) == (2, True, 0, 1)


def test_the_default_count_keeps_to_a_containers_quota(monkeypatch, tmp_path):
    quota, exists, real_open = tmp_path / "cpu.max", os.path.exists, open
    quota.write_text("100000 100000\n")
    moved = {"/sys/fs/cgroup/cpu.max": quota}
    monkeypatch.setattr(os.path, "exists", lambda path: exists(moved.get(path, path)))
    monkeypatch.setattr("builtins.open", lambda path, *a, **k: real_open(moved.get(path, path), *a, **k))
    assert system.usable_cpus() == 1


@pytest.mark.slow
def test_the_pool_has_no_data_race(tmp_path):
    sources = Path(__file__).with_name("pool_stress.cc"), ROOT / "custom_ops/cpu/runtime/pool.cc"
    flags = "-std=c++17", "-O1", "-fsanitize=thread", "-pthread", f"-I{ROOT / 'custom_ops'}"
    compile_cxx(*flags, *sources, "-o", tmp_path / "stress")
    # The sanitizer's memory map needs addresses that are not randomised.
    done = subprocess.run(["setarch", "-R", tmp_path / "stress"], capture_output=True, text=True, timeout=300)
    assert (done.stdout, done.stderr, done.returncode) == ("0 wrong, helped\n", "", 0)
