import os

import pytest

# PaddleX otherwise probes its model hosts.
os.environ["PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK"] = "True"
os.environ["DISABLE_MODEL_SOURCE_CHECK"] = "True"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Of tiny PaddleOCR-VL weights."""
    from tests.docs.ocr_models import write_reader
    from tools.paddleocr_vl_folder import V1

    return str(write_reader(tmp_path_factory.mktemp("model"), V1))
