"""`convert` and `serve` give the CPU's answers, from a model that runs on the device."""

import sys
from importlib.util import find_spec
from unittest.mock import NonCallableMock

import numpy as np
import pytest

from paddle_fusion.cli import main
from paddle_fusion.core.device import device_of, get_env_device
from paddle_fusion.engine import Engine
from paddle_fusion.models import SmolVLM
from paddle_fusion.ops.decoder import DecoderStep
from tests.documents.conftest import cache  # noqa: F401
from tests.documents.samples import text_pdf
from tests.examples.conftest import tiny_folder  # noqa: F401
from tests.server.conftest import in_this_process, noise, user

pytestmark = pytest.mark.platforms  # see LEFT_OUT in ../test_simulated.py


@pytest.fixture
def as_on_the_cpu(monkeypatch, on_cpu):
    """Runs a job on the CPU and on the device, and compares its answer, tokens and image embeddings."""
    devices, embeddings, generations = set(), [], []

    def spy(owner, name, observe):
        real = getattr(owner, name)

        def call(*arguments):
            observe(result := real(*arguments))
            return result

        monkeypatch.setattr(owner, name, call)

    spy(SmolVLM, "embed", embeddings.append)
    spy(Engine, "submit", generations.append)
    spy(DecoderStep, "run", lambda outputs: devices.add(device_of(outputs[0])))

    def here(job):
        for seen in (devices, embeddings, generations):
            seen.clear()
        answer = job()
        assert devices == set(map(device_of, embeddings)) == {get_env_device()}
        return answer, [x.tokens for x in generations], np.concatenate([x.numpy() for x in embeddings])

    def compare(job):
        with on_cpu():
            expected, expected_tokens, expected_embeddings = here(job)
        answer, tokens, found_embeddings = here(job)
        assert get_env_device() != "cpu" and (answer, tokens) == (expected, expected_tokens)
        np.testing.assert_allclose(found_embeddings, expected_embeddings, atol=1e-4)
        return answer

    return compare


@pytest.fixture
def doctags_without_docling(monkeypatch):
    """`--to doctags` imports docling-core and calls none of it, so the test can run without it."""
    is_missing = find_spec("docling_core") is None
    for name in ("docling_core.types.doc", "docling_core.types.doc.document") if is_missing else ():
        monkeypatch.setitem(sys.modules, name, NonCallableMock())
    yield
    if is_missing:
        sys.modules.pop("paddle_fusion.documents.export", None)


@pytest.mark.usefixtures("doctags_without_docling", "set_threads")
def test_convert(as_on_the_cpu, tiny_folder, tmp_path, capsys):  # noqa: F811
    options = "--model", str(tiny_folder), "--to", "doctags", "--max-new-tokens", "3"
    command = ["convert", str(text_pdf(tmp_path / "a.pdf", size=(300, 100))), *options]
    status, out = as_on_the_cpu(lambda: (main(command), capsys.readouterr().out))
    assert status == 1  # a random model does not finish the page
    assert out.startswith("<doctag><text>")


def test_serve(as_on_the_cpu, tiny_folder):  # noqa: F811
    def job():
        with in_this_process(tiny_folder) as server:
            reply = server.ask(user(noise(30, 20), "Read this."), max_tokens=4, temperature=0)
        return reply.choices[0].message.content, reply.usage.completion_tokens

    text, tokens = as_on_the_cpu(job)
    assert text and tokens == 4
