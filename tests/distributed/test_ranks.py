"""Real processes on loopback, started as a user starts them. The checks are in worker.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import paddle_fusion as pf
from tests.distributed import worker

pytestmark = pytest.mark.skipif(pf.get_env_device() != "cpu", reason="Gloo serves the CPU")


def launch(worker, ranks, folder, **variables):
    """What each rank of that module writes to FOLDER/RANK.json."""
    command = [sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--log_dir", folder]
    variables |= {
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    with subprocess.Popen(
        [*command, "--nproc_per_node", str(ranks), worker.__file__, folder],
        env=os.environ | variables | {"PYTHONPATH": str(Path(__file__).parents[2])},
        cwd=folder,
        stdout=subprocess.DEVNULL,
    ) as job:
        try:
            job.wait(timeout=180)
        except subprocess.TimeoutExpired:
            job.terminate()  # the launcher then stops its ranks
    reports = sorted(folder.glob("[0-9].json"))
    assert job.returncode == 0, "\n".join(x.read_text() for x in (*reports, *folder.glob("workerlog.*")))
    assert len(reports) == ranks
    return [json.loads(report.read_text()) for report in reports]


@pytest.fixture(scope="module", params=[2, 3, 4])
def outcomes(request, tmp_path_factory):
    return launch(worker, request.param, tmp_path_factory.mktemp("job"))


@pytest.mark.slow
@pytest.mark.parametrize("check", worker.CHECKS)
def test_ranks_reproduce_one_process(outcomes, check):
    for rank, outcome in enumerate(outcomes):
        assert outcome[check] == "passed", f"rank {rank}: {outcome[check]}"
