"""`pf.load`: PaddleOCR-VL's checkpoint goes straight into packed weights."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import paddle
import pytest

import paddle_fusion as pf
from tests.integrations.predictors import paddleocr, predictor
from tools.paddleocr_vl_folder import NAME

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("load", [predictor, paddleocr])
@pytest.mark.parametrize("dtypes", [{}, {"weight_dtype": "bfloat16"}, {"compute_dtype": "INT8"}], ids=str)
def test_loading_into_packed_weights_gives_the_patched_model(folder, load, dtypes, monkeypatch):
    from paddlex.inference.models.common.transformers.transformers import model_utils

    def weights(held):
        model = held if load is predictor else held.paddlex_pipeline.vl_rec_model
        return {name: x.numpy().tobytes() for name, x in model.infer.state_dict().items()}

    (expected, read), readers = load(folder), []
    pf.patch(expected, **dtypes)

    def create(folder):
        held, read = load(folder)
        readers.append(read)
        return held

    with monkeypatch.context() as context:
        context.delattr(model_utils, "load_state_dict")
        found = pf.load(create, folder, **dtypes)
    assert readers[0]() == read() and weights(found) == weights(expected)
    for held in (found, expected):
        pf.unpatch(held)
    assert readers[0]() == read() and weights(found) == weights(expected)


def test_loading_names_what_is_wrong_and_leaves_paddlex_as_it_was(folder, tmp_path):
    from paddlex import create_model

    broken = shutil.copytree(folder, tmp_path / "broken")
    config = json.loads((broken / "config.json").read_text())
    (broken / "config.json").write_text(json.dumps(config | {"intermediate_size": 80}))
    with pytest.raises(ValueError, match=r"gate_proj.weight has shape \[96, 64\]"):
        pf.load(create_model, NAME, model_dir=str(broken), device="cpu", weight_dtype="int8")
    held, _ = predictor(folder)
    assert type(held.infer.lm_head) is paddle.nn.Linear
    with pytest.raises(TypeError, match="`patch` takes"):
        pf.load(held)


@pytest.mark.parametrize("create", ["lambda: paddle.nn.Linear(4, 4)", "PaddleOCRVL, **options"])
def test_field_77_load_is_the_first_to_import_the_model_code(create, folder, run_python):
    options = {"pipeline_version": "v1", "vl_rec_model_dir": folder, "use_layout_detection": False}
    imports = "import paddle, paddle_fusion as pf" + "; from paddleocr import PaddleOCRVL" * ("OCR" in create)
    run_python("-c", f"{imports}; options = {options}; pf.load({create}, compute_dtype='int8')")


def test_a_layer_that_another_thread_builds_during_loading_has_values(folder, monkeypatch):
    from paddlex import create_model
    from paddlex.inference.models.doc_vlm.modeling import PaddleOCRVLForConditionalGeneration as Model

    def has_values():
        return paddle.nn.Linear(2, 2).weight._is_initialized()

    def watched(model, config):
        with ThreadPoolExecutor(1) as pool:
            seen.extend([has_values(), pool.submit(has_values).result()])
        build(model, config)

    build, seen = Model.__init__, []
    monkeypatch.setattr(Model, "__init__", watched)
    pf.load(create_model, NAME, model_dir=folder, device="cpu")
    assert seen == [False, True]
