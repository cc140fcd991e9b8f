"""`patch` on what users hold: a predictor or a pipeline, loaded from a folder of tiny weights."""

import io
import json
import threading
import warnings

import numpy as np
import pytest
from paddle.base import core

import paddle_fusion as pf
from tests.integrations import tiny

pytestmark = pytest.mark.integration

NAME = "PaddleOCR-VL-0.9B"
PAGE = np.random.default_rng(0).integers(0, 256, [56, 84, 3], "uint8")
OPTIONS = {"max_new_tokens": 12, "min_pixels": 28 * 28, "max_pixels": 28 * 28 * 8}


def write_tokenizer(folder):
    import sentencepiece

    rng, model = np.random.default_rng(0), io.BytesIO()
    words = ["".join(rng.choice(list("abcdefghijOCR:"), 4)) for _ in range(500)]
    symbols = ["<|IMAGE_END|>", "<|UNUSED|>", "<|IMAGE_PLACEHOLDER|>", "<|video_pad|>", "<|IMAGE_START|>"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words),
        model_writer=model,
        model_type="bpe",
        vocab_size=tiny.TEXT["vocab_size"],
        user_defined_symbols=symbols,  # ids 3 to 7
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text("{}")
    template = "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>{{ messages[0].content[1].text }}"
    (folder / "chat_template.jinja").write_text(template)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from safetensors.numpy import save_file

    folder, model = tmp_path_factory.mktemp("model"), tiny.build(tiny.ocr_vl)
    transposed = model.get_transpose_weight_keys()
    weights = {name: x.numpy() for name, x in model.get_hf_state_dict().items()}
    weights = {name: np.ascontiguousarray(x.T if name in transposed else x) for name, x in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(tiny.OCR_VL))
    (folder / "preprocessor_config.json").write_text("{}")
    (folder / "inference.yml").write_text(f"Global:\n  model_name: {NAME}\n")
    write_tokenizer(folder)
    return str(folder)


def predictor(folder):
    from paddlex import create_model

    held = create_model(NAME, model_dir=folder, device="cpu")
    query = {"image": PAGE, "query": "OCR:"}
    return held, lambda **options: next(iter(held.predict(query, **OPTIONS, **options)))["result"]


def read_with(held, **options):
    (page,) = held.predict(PAGE, **OPTIONS, **options)
    return page["parsing_res_list"][0].content


def pipeline(folder):
    from paddlex import create_pipeline

    config = {
        "pipeline_name": "PaddleOCR-VL",
        "use_doc_preprocessor": False,
        "use_layout_detection": False,
        "use_queues": True,  # the model then runs in another thread
        "SubModules": {"VLRecognition": {"model_name": NAME, "model_dir": folder}},
    }
    held = create_pipeline(config=config, device="cpu")
    return held, lambda **options: read_with(held, **options)


def paddleocr(folder):
    from paddleocr import PaddleOCRVL

    held = PaddleOCRVL(
        pipeline_version="v1",
        vl_rec_model_dir=folder,
        use_layout_detection=False,
        use_doc_orientation_classify=False,
        use_doc_unwarping=False,
        device="cpu",
    )
    return held, lambda **options: read_with(held, **options)


@pytest.mark.parametrize("load", [predictor, pipeline, paddleocr])
def test_the_model_inside_is_found_patched_and_restored(load, folder):
    held, read = load(folder)
    stock = read()
    assert stock

    report = pf.patch(held)
    assert sum(path.endswith("infer.model.layers.1.self_attn") for path in report.replaced) == 1
    assert read() == stock
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert read(repetition_penalty=5.0) != stock
    assert not [x for x in caught if "repetition_penalty" in str(x.message)]
    assert read() == stock

    pf.unpatch(held)
    with pytest.warns(UserWarning, match="repetition_penalty"):
        assert read(repetition_penalty=5.0) == stock


@pytest.mark.parametrize("load", [predictor, pipeline, paddleocr])
def test_the_callers_backend_reaches_the_model(load, folder):
    held, read = load(folder)
    pf.patch(held, "bfloat16")
    with pf.use_backend("paddle"), pf.record_backends() as served:
        assert read()
    assert {"attention", "layer_norm", "rms_norm"} <= {operator for operator, _ in served}
    assert {backend for _, backend in served} == {"paddle"}


def test_the_thread_count_outlasts_a_reset(folder, set_threads, monkeypatch):
    held, read = pipeline(folder)
    pf.patch(held)
    set_threads(2)
    counts = []
    monkeypatch.setattr(core, "set_num_threads", lambda n: counts.append((n, threading.current_thread())))
    read()
    assert [n for n, thread in counts if thread is not threading.main_thread()] == [2]
