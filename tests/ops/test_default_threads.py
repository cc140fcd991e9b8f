"""The kernels' thread count in a fresh process, on a machine that claims to have six usable CPUs."""

import json
import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT

pytestmark = [pytest.mark.usefixtures("native"), pytest.mark.skipif(sys.platform != "linux", reason="forks")]

SIX_CPUS = """
import json, os
os.cpu_count, os.sched_getaffinity, exists = lambda: 8, lambda _: set(range(6)), os.path.exists
os.path.exists = lambda path: "cgroup" not in str(path) and exists(path)
"""
IMPORTS = "import paddle, paddle_fusion as pf\nfrom paddle_fusion.native.loader import kernels\n"
COUNTS = "print(json.dumps([kernels.num_threads(), pf.get_num_threads()]))\n"

EVERYWHERE = """
import ctypes, pathlib
from concurrent.futures import ThreadPoolExecutor
intel = pathlib.Path(paddle.__file__).parent / "libs/libiomp5.so"
openmp = ctypes.CDLL(str(intel) if intel.exists() else "libgomp.so.1")
x, before = paddle.ones([4096, 1024]), len(os.listdir("/proc/self/task"))
pf.rms_norm(x)
started = len(os.listdir("/proc/self/task")) - before
if (child := os.fork()) == 0:
    pf.rms_norm(x)
    os._exit(kernels.num_threads())
print(json.dumps({
    "started": started >= 5,
    "in a thread": ThreadPoolExecutor(1).submit(kernels.num_threads).result(),
    "in a child": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]),
    "Paddle's": openmp.omp_get_max_threads() if intel.exists() else 1,
    "KMP_INIT_AT_FORK": os.environ.get("KMP_INIT_AT_FORK"),
}))
"""

RANK = """
def report(folder):
    pf.rms_norm(paddle.ones([2]))
    with open(f"{folder}/rank{os.environ['PADDLE_TRAINER_ID']}", "w") as file:
        print(kernels.num_threads(), file=file)

if __name__ == "__main__":
    import sys
    if "PADDLE_TRAINER_ID" in os.environ:
        report(sys.argv[1])
    else:
        paddle.distributed.spawn(report, (sys.argv[1],), nprocs=2, backend="gloo")
"""


def python(*arguments, **variables):
    """As from a shell, without what this process's imports have put into the environment."""
    ours = ("OMP_", "KMP_", "PADDLE_", "CUSTOM_DEVICE_ROOT")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    environment |= {"PYTHONPATH": str(ROOT), **variables}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_usable_cpu_serves_in_every_thread_and_child_and_paddle_is_left_alone():
    assert json.loads(python("-c", SIX_CPUS + IMPORTS + EVERYWHERE)) == {
        "started": True,
        "in a thread": 6,
        "in a child": 6,
        "Paddle's": 1,
        "KMP_INIT_AT_FORK": None,
    }


TWO_HOSTS = {"PADDLE_CURRENT_ENDPOINT": "a:2", "PADDLE_TRAINER_ENDPOINTS": "a:1,a:2,a:3,ab:1,ab:2,ab:3"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "first", "expected"),
    [
        ({"OMP_NUM_THREADS": "1"}, "", 1),
        ({}, "os.environ['OMP_NUM_THREADS'] = '1'\n", 1),
        ({"OMP_NUM_THREADS": "4", "PADDLE_LOCAL_SIZE": "2"}, "", 4),
        ({"PADDLE_LOCAL_SIZE": "8"}, "", 1),
        (TWO_HOSTS, "", 2),
    ],
    ids=["shell", "program", "a-rank-obeys", "more-ranks-than-cpus", "two-hosts"],
)
def test_the_users_count_wins_and_else_local_ranks_share(variables, first, expected):
    assert json.loads(python("-c", SIX_CPUS + first + IMPORTS + COUNTS, **variables)) == [expected] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launch", "variables", "expected"), [(True, {}, 3), (True, {"OMP_NUM_THREADS": "1"}, 1), (False, {}, 3)]
)
def test_the_ranks_of_a_real_job_share_the_cpus(tmp_path, launch, variables, expected):
    (script := tmp_path / "job.py").write_text(SIX_CPUS + IMPORTS + RANK)
    launcher = ["-m", "paddle.distributed.launch", "--nproc_per_node=2", f"--log_dir={tmp_path}/log"]
    python(*(launcher if launch else []), script, tmp_path, **variables)
    assert [int(file.read_text()) for file in tmp_path.glob("rank*")] == [expected] * 2
