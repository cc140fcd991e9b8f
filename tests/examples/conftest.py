import json
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def reference():
    """Transformers' results, as tools/smolvlm_reference.py recorded them."""
    return json.loads(Path(__file__).with_name("reference.json").read_text())


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    pytest.importorskip("ml_dtypes", reason="needs the extra `test`")
    from tools import tiny_smolvlm

    return tiny_smolvlm.write(tmp_path_factory.mktemp("tiny"))
