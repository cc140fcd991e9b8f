import os
import shutil
import socket
import subprocess
import sysconfig
from contextlib import contextmanager

import pytest
from PIL import Image, ImageDraw

from tests.docs.pages import ROOT, SERVER
from tests.server.conftest import command_running

TITLE = "Annual report"
PARAGRAPH = "The harbour handled more ships this year than ever before."


def printed_page():
    page = Image.new("RGB", (800, 300), "white")
    ImageDraw.Draw(page).text((30, 25), TITLE, "black", font_size=36)
    ImageDraw.Draw(page).text((30, 110), PARAGRAPH, "black", font_size=24)
    return page


@pytest.fixture
def folder(tmp_path):
    """A clone without the package, so that only the installed one imports, and the files that docs name."""
    folder = tmp_path / "clone"
    left_out = shutil.ignore_patterns("__pycache__")
    for name in (".ci", "custom_ops", "docs", "examples", "tests", "tools"):
        shutil.copytree(ROOT / name, folder / name, ignore=left_out)
    for name in ("LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, folder)
    (ROOT / "build").mkdir(exist_ok=True)
    (folder / "build").symlink_to(ROOT / "build")  # the simulated device is compiled once
    for name in ("report.pdf", "page.png", "a.jpg", "b.png"):
        printed_page().save(folder / name)
    return folder


@pytest.fixture
def shell(folder, native):
    """Runs a line in that folder, as in a terminal where this environment is active."""

    def run(line, status=0, **variables):
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        environment = os.environ | {"PATH": path} | variables
        done = subprocess.run(
            ["bash", "-c", line], cwd=folder, env=environment, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == status, done.stdout[-4000:] + done.stderr[-4000:]
        return done

    return run


@pytest.fixture
def offline():
    """Variables under which any download fails: the proxy is a port of ours that refuses connections."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{port.getsockname()[1]}"
        yield {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "localhost,127.0.0.1"}


@contextmanager
def served(code, paddlex_home):
    """Starts the server that a sample or a command asks, if any. -> the code, with that server's port"""
    if SERVER not in code:
        yield code
        return
    model = [paddlex_home / "official_models/PaddleOCR-VL-1.6"]
    if "paddleocr" not in code:
        model = ["ibm-granite/granite-docling-258M", "--compute", "int8"]
    with command_running("--model", *model, folder=paddlex_home.parent) as (_, url):
        yield code.replace(SERVER, url)
