from importlib.resources import files
from itertools import islice

import numpy as np
import paddle
import pytest

pytest.importorskip("ml_dtypes", reason="needs the extra `examples`")
transformers = pytest.importorskip("transformers", reason="needs the extra `examples`")

import paddle_fusion as pf  # noqa: E402
from examples.smolvlm import DEFAULT_IMAGE, DEFAULT_MODEL, prompt  # noqa: E402
from examples.smolvlm.checkpoint import Checkpoint  # noqa: E402
from examples.smolvlm.model import SmolVLM  # noqa: E402


def load(folder, weights="bfloat16"):
    return SmolVLM(Checkpoint(folder, weights), transformers.AutoConfig.from_pretrained(folder).to_dict())


def inputs(folder, case, image=DEFAULT_IMAGE):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    return prompt.encode(processor, prompt.read_image(image), case["question"], case["split"])


def first_logits_error(model, ids, tiles, case):
    with paddle.no_grad():
        logits = model.next_logits(model.embed(ids, tiles), model.decoder.new_caches()).numpy()
    return np.abs([logits[int(token)] - value for token, value in case["first_logits"].items()]).max()


@pytest.mark.parametrize("name", ["tiny", "tiny_split_penalised"])
@pytest.mark.parametrize("weights", ["float32", "bfloat16"])
def test_tiny_model_matches_transformers(backend, tiny_folder, reference, name, weights):
    case, model = reference[name], load(tiny_folder, weights)
    ids, tiles = inputs(tiny_folder, case)
    assert len(tiles) == (5 if case["split"] else 1)
    assert first_logits_error(model, ids, tiles, case) < 1e-4
    tokens = model.generate(ids, tiles, repetition_penalty=case["penalty"])
    assert list(islice(tokens, len(case["tokens"]))) == case["tokens"]


def test_int8_is_close_but_not_exact(backend, tiny_folder, reference):
    case = reference["tiny"]
    assert 1e-3 < first_logits_error(load(tiny_folder, "int8"), *inputs(tiny_folder, case), case) < 0.1


def test_stops_at_a_stop_token_or_a_full_context(tiny_folder, reference):
    case, model = reference["tiny"], load(tiny_folder)
    ids, tiles = inputs(tiny_folder, case)
    assert list(model.generate(ids, tiles, stop=[case["tokens"][2]])) == case["tokens"][:3]
    ids += [0] * (510 - len(ids))
    assert len(list(model.generate(ids, tiles))) == 2
    with pytest.raises(ValueError, match="the prompt has 512 tokens; expected fewer than 512"):
        next(model.generate([*ids, 0, 0], tiles))


def test_a_decoded_token_takes_four_calls_a_layer(native, tiny_folder, reference):
    model = load(tiny_folder)
    tokens = model.generate(*inputs(tiny_folder, reference["tiny"]))
    next(tokens)
    with pf.record_backends() as served:
        next(tokens)
    per_layer = {"normed_linear": 1, "append_attention": 1, "linear": 1, "mlp": 1}
    assert served == {
        (name, "cpu"): calls * len(model.decoder.layers) + (name == "normed_linear")
        for name, calls in per_layer.items()
    }


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    from PIL import Image

    Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], "uint16")).save(tmp_path / "deep.png")
    assert np.asarray(prompt.read_image(tmp_path / "deep.png")).tolist() == [[0, 128, 255]]
    sideways = Image.Exif()
    sideways[0x0112] = 6
    Image.new("RGB", (8, 2)).save(tmp_path / "phone.JPG", exif=sideways)
    assert prompt.read_image(tmp_path / "phone.JPG").size == (2, 8)


@pytest.fixture(scope="module")
def real():
    folder = prompt.model_folder(DEFAULT_MODEL)
    return folder, load(folder)


@pytest.mark.model
@pytest.mark.parametrize(
    ("name", "answer"), [("chelsea", "A cat is present."), ("page", "Region-based segmentation")]
)
def test_real_weights_match_transformers_on_the_native_kernels(native, real, reference, name, answer):
    (folder, model), case = real, reference[name]
    ids, tiles = inputs(folder, case, files("skimage") / f"data/{name}.png")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with pf.record_backends() as served:
        tokens = list(islice(model.generate(ids, tiles, [tokenizer.eos_token_id]), 24))
    assert tokenizer.decode(tokens, skip_special_tokens=True).strip() == answer
    assert tokens == case["tokens"]
    assert {backend for _, backend in served} == {"cpu"}
    assert first_logits_error(model, ids, tiles, case) < 2e-3
