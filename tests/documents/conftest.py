import pytest

from paddle_fusion.cli import main
from tests.examples.conftest import tiny_folder  # noqa: F401


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Where a job with no output folder keeps its journal."""
    monkeypatch.setattr("paddle_fusion.documents.journal.user_cache_path", lambda name: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def convert(tiny_folder, capsys, set_threads):  # noqa: F811
    """Runs the command, on the tiny model unless another is given. -> exit status, stdout, stderr"""
    pytest.importorskip("docling_core", reason="needs the extra `documents`")

    def run(*arguments):
        try:
            status = main(["convert", "--model", str(tiny_folder), *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
