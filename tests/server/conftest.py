import base64
import io
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.conftest import ROOT
from tests.models.conftest import ocr_folder, tiny_folder  # noqa: F401


def noise(width=60, height=40, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, [height, width, 3], "uint8"))


def data_url(content):
    if isinstance(content, Image.Image):
        content.save(file := io.BytesIO(), "PNG")
        content = file.getvalue()
    return "data:image/png;base64," + base64.b64encode(content).decode()


def user(*parts):
    """A part is a text, an image, an image's bytes, or a URL in a list."""
    content = [
        {"type": "text", "text": x}
        if isinstance(x, str)
        else {"type": "image_url", "image_url": {"url": x[0] if isinstance(x, list) else data_url(x)}}
        for x in parts
    ]
    return {"role": "user", "content": content}


@contextmanager
def command_running(*arguments, folder=ROOT):
    """`paddle-fusion serve` on a free port. -> the process, and its URL"""
    command = [sys.executable, "-m", "paddle_fusion", "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=folder) as process:
        try:
            said = ""
            while not (url := re.search(r"served at (\S+)", said)):
                said += (line := process.stderr.readline())
                assert line, said
            yield process, url[1]
        finally:
            process.kill()


@contextmanager
def in_this_process(folder, api_key=None, batch_size=4):
    """A server on a free port of loopback, whose parts a test can reach."""
    import openai
    import uvicorn

    from paddle_fusion import models
    from paddle_fusion.server import app, process, worker

    model, listener = models.load(folder), process.listen("127.0.0.1", 0)
    working, port = worker.Worker(model, batch_size), listener.getsockname()[1]
    routes = app.create_app(working, "tiny", model.nickname, api_key)
    server = uvicorn.Server(uvicorn.Config(routes, log_level="warning", lifespan="off"))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=api_key or "none", max_retries=0)

    def ask(*messages, **fields):
        fields = {"model": "tiny", "max_tokens": 12} | fields
        return client.chat.completions.create(messages=messages, **fields)

    try:
        yield SimpleNamespace(model=model, worker=working, port=port, client=client, ask=ask)
    finally:
        client.close()
        server.should_exit = True
        working.stop(0)
        thread.join()
        working.close()


@pytest.fixture(scope="module")
def server(tiny_folder):  # noqa: F811
    with in_this_process(tiny_folder) as running:
        yield running


@pytest.fixture(scope="module")
def ocr_server(ocr_folder):  # noqa: F811
    with in_this_process(ocr_folder) as running:
        yield running
