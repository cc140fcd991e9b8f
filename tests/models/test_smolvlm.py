"""The whole model, against what Transformers computes."""

from importlib.resources import files

import numpy as np
import pytest
from PIL import Image

import paddle_fusion as pf
from paddle_fusion.cli.generate import SAMPLE_IMAGE
from paddle_fusion.engine import Engine
from paddle_fusion.models import SmolVLM


def ask(model, case, image=SAMPLE_IMAGE, **options):
    options = {"max_new_tokens": 24, "repetition_penalty": case["penalty"], **options}
    return model.request(Image.open(image), case["question"], split=case["split"], **options)


def answer(model, request):
    return Engine(model.spec, model.weights).generate([request])[0]


def first_logits_error(model, request, case):
    logits = Engine(model.spec, model.weights).logits(request)[-1]
    return np.abs([logits[int(token)] - value for token, value in case["first_logits"].items()]).max()


@pytest.mark.parametrize("name", ["tiny", "tiny_split_penalised"])
@pytest.mark.parametrize("weights", ["float32", None])
def test_tiny_model_matches_transformers(backend, tiny_folder, reference, name, weights):
    case, model, progress = reference[name], SmolVLM(tiny_folder, weight_dtype=weights), []
    request = ask(model, case, on_tile=lambda *counts: progress.append(counts))
    tiles = 5 if case["split"] else 1
    assert progress == [(done, tiles) for done in range(tiles + 1)]
    assert first_logits_error(model, request, case) < 1e-4
    assert answer(model, request).tokens == case["tokens"]


@pytest.mark.parametrize("option", ["weight_dtype", "compute_dtype"])
def test_int8_is_close_but_not_exact(backend, tiny_folder, reference, option):
    case, model = reference["tiny"], SmolVLM(tiny_folder, **{option: "int8"})
    assert 1e-3 < first_logits_error(model, ask(model, case), case) < 0.2


def test_it_stops_at_any_of_the_checkpoints_stop_tokens(edited, reference):
    case = reference["tiny"]
    model = SmolVLM(edited("generation_config.json", eos_token_id=[257, case["tokens"][2]]))
    generation = answer(model, ask(model, case))
    assert (generation.tokens, generation.finish) == (case["tokens"][:3], "stop")


def test_a_prompt_that_fills_the_context_is_refused_before_any_tile(tiny_folder):
    model, image = SmolVLM(tiny_folder), Image.open(SAMPLE_IMAGE)
    room = 512 - len(model.request(image, "", split=False).ids)
    assert len(answer(model, model.request(image, "a" * (room - 2), split=False, stop_tokens=())).tokens) == 2
    with pytest.raises(ValueError, match="the prompt has 512 tokens; expected fewer than 512"):
        model.request(image, "a" * room, split=False, on_tile=pytest.fail)


def test_a_prompt_needs_no_image(tiny_folder):
    model = SmolVLM(tiny_folder)
    request = model.request(None, "Hi", max_new_tokens=3)
    assert model.processor.chat.decode(request.ids) == "User:Hi<end_of_utterance>Assistant:"
    assert len(answer(model, request).tokens) == 3


@pytest.fixture(scope="module")
def real():
    return SmolVLM()


@pytest.mark.model
@pytest.mark.parametrize(
    ("name", "text"), [("chelsea", "A cat is present."), ("page", "Region-based segmentation")]
)
def test_real_weights_match_transformers_on_the_native_kernels(native, real, reference, name, text):
    case = reference[name]
    with pf.record_backends() as served:
        request = ask(real, case, files("skimage") / f"data/{name}.png")
        tokens = answer(real, request).tokens
    assert real.decode(tokens, keep_markup=False).strip() == text
    assert tokens == case["tokens"]
    assert {backend for _, backend in served} == {"cpu"}
    assert first_logits_error(real, request, case) < 2e-3
