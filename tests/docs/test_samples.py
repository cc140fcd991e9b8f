"""Runs the Python samples of the README and the docs as they are typed, each page in a new process.

A sample that needs PaddleX, PaddleFormers or a download runs alone.
"""

import os
import re
import sysconfig
from pathlib import Path

import pytest

from tests.docs import ocr_models
from tests.docs.conftest import served
from tests.docs.pages import BLOCK, NOT_CODE, PAGES, PYTHON, SERVER, SHELL, blocks, needs, plain_script

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# Runs after a sample that reads "page.png".
THE_PAGE_WAS_READ = """
(page,) = pages
assert [(x.label, bool(x.content)) for x in page["parsing_res_list"]] == [
    ("paragraph_title", True), ("text", True)
]
"""
NATIVELY = """
with pf.record_backends() as served:
    pipeline.predict("page.png", max_new_tokens=2)
assert {("attention", "cpu"), ("decoder_step", "cpu")} <= set(served), served
assert {backend for _, backend in served} == {"cpu"}, served
"""


def samples():
    for page in PAGES:
        text = page.read_text("utf-8")
        if script := plain_script(text):
            yield pytest.param(script, id=page.name)
        for code in filter(needs, blocks(text, PYTHON)):
            line = len(code) - len(code.lstrip("\n"))
            yield pytest.param(code, marks=needs(code), id=f"{page.name}:{line}")


@pytest.mark.docs
@pytest.mark.parametrize("code", list(samples()))
def test_the_sample_runs(code, folder, shell, tmp_path, offline):
    variables = {"PADDLE_FUSION_NUM_THREADS": ""}  # the default count
    if pytest.mark.model not in needs(code):
        variables |= offline
    if "PaddleOCRVL" in code:
        variables |= ocr_models.variables(tmp_path / "paddlex")
        code += THE_PAGE_WAS_READ + NATIVELY * (SERVER not in code)
    with served(code, tmp_path / "paddlex") as code:
        (folder / "sample.py").write_text(code, "utf-8")
        shell("python sample.py", **variables)
        if "resume_from_checkpoint" in code:
            again = shell("python sample.py", **variables)
            assert "Continuing training from global step" in again.stdout + again.stderr


@pytest.mark.docs
def test_the_samples_get_the_native_kernels_and_in_ci_the_wheel(shell):
    code = "from paddle_fusion.native import loader; print(loader.folder); raise SystemExit(loader.failure())"
    kernels = Path(shell(f"python -c '{code}'").stdout.strip())
    assert not os.environ.get("CI") or kernels.is_relative_to(Path(sysconfig.get_path("platlib")).resolve())


@each_page
def test_every_block_is_in_a_language_that_is_run(page):
    text = page.read_text("utf-8")
    assert not re.search("```|~~~", BLOCK.sub("", text))
    assert {block[1] for block in BLOCK.finditer(text)} <= {*PYTHON, *SHELL, *NOT_CODE}
    for code in blocks(text, PYTHON):
        compile(code, page, "exec")


@each_page
def test_relative_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
