"""PaddleOCR's pipeline and command read through the server what they read natively."""

import json
import os
import subprocess
import sys

import pytest

from tests.docs import ocr_models
from tests.docs.conftest import offline, printed_page  # noqa: F401
from tests.server.conftest import command_running

pytestmark = pytest.mark.integration

# The page is grey: natively, PaddleX hands the model a page's colours in the wrong order.
PIPELINES = """
import json, sys
from paddleocr import PaddleOCRVL

def texts(**options):
    (page,) = PaddleOCRVL(device="cpu", **options).predict("page.png", max_new_tokens=24)
    return [block.content for block in page["parsing_res_list"]]

print(json.dumps([texts(), texts(vl_rec_backend="llama-cpp-server", vl_rec_server_url=sys.argv[1])]))
"""


def test_the_text_is_the_native_pipelines(tmp_path, cpu_only, offline):  # noqa: F811
    variables = os.environ | offline | ocr_models.variables(home := tmp_path / "paddlex")
    printed_page().save(tmp_path / "page.png")

    def run(*arguments):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=variables, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode(), done.stderr.decode()

    with command_running("--model", home / "official_models/PaddleOCR-VL-1.6") as (_, url):
        native, served = json.loads(run("-c", PIPELINES, url)[0].splitlines()[-1])
        server = "--vl_rec_backend", "llama-cpp-server", "--vl_rec_server_url", url
        _, said = run("-m", "paddleocr", "doc_parser", "-i", "page.png", *server)
    assert served == native and len(native) == 2 and all(native) and native[1][0] == " "
    assert all(text[:20] in said for text in native)  # the command has no limit on tokens
