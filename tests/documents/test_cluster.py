"""`--ray`, on two nodes on loopback."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from paddle_fusion import documents
from tests.documents.test_convert import scans

ray = pytest.importorskip("ray", reason="needs the extra `ray`")
pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(monkeypatch):
    from ray.cluster_utils import Cluster

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Ray's switch for staying on loopback
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
    cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    cluster.add_node(**node)
    yield cluster
    cluster.shutdown()


def kill_a_busy_worker(finished):
    """Returns whether it found one. Ray names a worker's process after the task that it is running."""
    import psutil

    while not finished.wait(0.01):
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.name().startswith("ray::_read"):
                    process.kill()
                    return True
    return False


def test_the_output_is_one_machines_although_a_worker_is_killed(cluster, tiny_folder, tmp_path):
    path, options = scans(tmp_path / "a.tif", 100), {"model": tiny_folder, "max_new_tokens": 12}
    results, finished = documents.convert(path, ray=cluster.address, **options), threading.Event()
    found = [next(results) for _ in range(5)]
    with ThreadPoolExecutor(1) as pool:
        killed = pool.submit(kill_a_busy_worker, finished)
        try:
            found += results
        finally:
            finished.set()
    assert killed.result()
    assert found == list(documents.convert(path, **options))
    assert not ray.is_initialized()


def test_a_cluster_that_is_not_there_is_named(convert, tmp_path):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))  # which refuses connections
        address = f"127.0.0.1:{port.getsockname()[1]}"
        status, out, err = convert(scans(tmp_path / "a.tif", 1), "--ray", address)
    assert (status, out) == (1, "") and f"cannot reach the Ray cluster at {address}" in err
