"""`--ray`, on two nodes on loopback."""

import socket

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


def workers():
    import psutil

    return [x for x in psutil.Process().children(recursive=True) if x.name().startswith("ray::_read")]


def test_the_output_is_one_machines_although_a_worker_is_killed(cluster, tiny_folder, tmp_path):
    path, options = scans(tmp_path / "a.tif", 100), {"model": tiny_folder, "max_new_tokens": 12}
    found, killed = [], False
    for result in documents.convert(path, ray=cluster.address, **options):
        found.append(result)
        if not killed and len(found) > 5 and len(busy := workers()) == 2:
            busy[0].kill()
            killed = True
    assert killed and found == list(documents.convert(path, **options)) and not ray.is_initialized()


def test_a_cluster_that_is_not_there_is_named(convert, tmp_path):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))  # which refuses connections
        address = f"127.0.0.1:{port.getsockname()[1]}"
        status, out, err = convert(scans(tmp_path / "a.tif", 1), "--ray", address)
    assert (status, out) == (1, "") and f"cannot reach the Ray cluster at {address}" in err
