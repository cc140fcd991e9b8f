import json
import shutil

import pytest

from tests.examples.conftest import reference, tiny_folder  # noqa: F401
from tools import paddleocr_vl_folder


@pytest.fixture(scope="session")
def ocr_folder(tmp_path_factory):
    return paddleocr_vl_folder.write(tmp_path_factory.mktemp("ocr"), release=paddleocr_vl_folder.V1_6)


@pytest.fixture
def edited(tiny_folder, tmp_path):  # noqa: F811
    """A copy of the tiny model, with these fields set in one of its files. "a.b" is b inside a."""

    def edit(file="config.json", **fields):
        folder = tmp_path / "model"
        if not folder.exists():
            shutil.copytree(tiny_folder, folder)
        content = json.loads((folder / file).read_text())
        for name, value in fields.items():
            part, _, key = name.rpartition(".")
            (content[part] if part else content)[key] = value
        (folder / file).write_text(json.dumps(content))
        return folder

    return edit
