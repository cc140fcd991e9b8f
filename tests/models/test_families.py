"""Each family on the engine, against what `python -m tools.family_reference` took from Transformers."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes  # noqa: F401 (it lets NumPy read bfloat16)
import numpy as np
import paddle
import pytest

import paddle_fusion as pf
from paddle_fusion.engine import DecoderSpec, Engine, Request
from paddle_fusion.models import load_decoder

safetensors = pytest.importorskip("safetensors.numpy")
FOLDER = Path(__file__).parent / "families"
each_family = pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.iterdir()))


def request_and_logits(name, **options):
    with np.load(FOLDER / name / "answers.npz") as archive:
        inputs = dict(archive)
    logits = inputs.pop("logits")
    if "embeddings" in inputs:
        inputs |= {"embeddings": paddle.to_tensor(inputs["embeddings"]), "image_token": 0}
    return Request(**inputs, **options), logits


def assert_logits(engine, name, tolerance=2e-5):
    request, expected = request_and_logits(name)
    assert np.abs(engine.logits(request) - expected).max() < tolerance * np.abs(expected).max()


@each_family
@pytest.mark.parametrize("chunk_size", [1, 5, 64])
def test_logits(backend, name, chunk_size):
    assert_logits(
        Engine(*load_decoder(FOLDER / name), chunk_size=chunk_size, page_size=4, cache_tokens=64), name
    )


@each_family
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_narrow_arithmetic_is_near_and_takes_one_call_a_step(native, name, dtype):
    engine = Engine(*load_decoder(FOLDER / name, compute_dtype=dtype), cache_tokens=512, speculate=False)
    request, expected = request_and_logits(name, max_new_tokens=6)
    assert np.median(np.abs(engine.logits(request) - expected)) < 0.03 * np.abs(expected).max()
    requests = [request, Request([3, 1, 4], max_new_tokens=6), request]
    with pf.record_backends() as served:
        together = [x.tokens for x in engine.generate(requests)]
    assert served == {("decoder_step", "cpu"): 6, ("sample", "cpu"): 6}
    assert together == [engine.generate([x])[0].tokens for x in requests]


def edited(name, folder, edit):
    shutil.copytree(FOLDER / name, folder := folder / name)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(edit(config)))
    return folder


@each_family
def test_a_config_gives_one_spec_in_every_form(name):
    spec, config = load_decoder(FOLDER / name)[0], json.loads((FOLDER / name / "config.json").read_text())
    assert DecoderSpec.from_config(config) == DecoderSpec.from_config(SimpleNamespace(**config)) == spec
    transformers = pytest.importorskip("transformers", reason="needs the extra `examples`")
    loaded = transformers.AutoConfig.from_pretrained(FOLDER / name)
    assert DecoderSpec.from_config(loaded) == DecoderSpec.from_config(loaded.get_text_config()) == spec


@pytest.mark.parametrize("model_type", ["mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3_text"])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"num_key_value_heads": 2, "sliding_window": 9},
        {"use_sliding_window": True},
        {"use_sliding_window": True, "sliding_window": None},
    ],
    ids=str,
)
def test_omitted_and_null_fields_mean_what_they_do_in_transformers(model_type, fields):
    transformers = pytest.importorskip("transformers", reason="needs the extra `examples`")
    given = {"hidden_size": 4096, "num_attention_heads": 64, "num_hidden_layers": 30} | fields
    theirs = transformers.AutoConfig.for_model(model_type, **given)
    spec = DecoderSpec.from_config(given | {"model_type": model_type})
    assert (spec.num_kv_heads, spec.head_dim, spec.max_length, spec.norm_eps) == (
        theirs.num_key_value_heads,
        getattr(theirs, "head_dim", 64),
        theirs.max_position_embeddings,
        theirs.rms_norm_eps,
    )
    kinds = getattr(theirs, "layer_types", None) or ["sliding_attention"] * 30
    sizes = [theirs.sliding_window if kind == "sliding_attention" else None for kind in kinds]
    assert [window and window + 1 for window in spec.windows or [None] * 30] == sizes


def test_a_tied_checkpoint_of_the_base_model_has_no_prefix(tmp_path):
    path = edited("gemma3_text", tmp_path, dict) / "model.safetensors"
    weights = safetensors.load_file(path)
    safetensors.save_file({key.removeprefix("model."): x for key, x in weights.items()}, path)
    assert_logits(Engine(*load_decoder(path.parent), cache_tokens=64), "gemma3_text")


def test_the_older_spelling_of_ernie_vl(tmp_path):
    def flattened(config):
        text = config["text_config"]
        rope = text.pop("rope_parameters")
        del text["mlp_layer_types"]
        text |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "moe_num_experts": [4, 4]}
        return text | {
            "model_type": "ernie4_5_moe_vl",
            "moe_layer_start_index": [1, 1],
            "moe_layer_end_index": [3, 2],
        }

    folder = edited("ernie4_5_vl_moe", tmp_path, flattened)
    assert_logits(Engine(*load_decoder(folder), cache_tokens=64), "ernie4_5_vl_moe")


def test_experts_stacked_as_transformers_4_has_them(tmp_path):
    path = edited("qwen3_vl_moe", tmp_path, dict) / "model.safetensors"
    weights = safetensors.load_file(path)
    safetensors.save_file(
        {k: x.swapaxes(1, 2).copy() if ".experts." in k else x for k, x in weights.items()}, path
    )
    assert_logits(Engine(*load_decoder(path.parent), cache_tokens=64), "qwen3_vl_moe")


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "mamba"},
        {"hidden_act": "relu"},
        {"layer_types": ["linear_attention"] * 3},
        {"vocab_size": None},
    ],
    ids=str,
)
def test_what_is_not_supported_is_named(tmp_path, change):
    with pytest.raises((TypeError, ValueError), match=next(iter(change))):
        load_decoder(edited("qwen3", tmp_path, lambda config: config | change))


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_by_default_no_weight_is_rounded(tmp_path, name, dtype):
    """Every other matrix is one that bfloat16 cannot hold."""
    folder = edited(name, tmp_path, lambda config: config)
    weights = safetensors.load_file(folder / "model.safetensors")
    for key in sorted(weights)[::2]:
        weights[key] = (weights[key].astype("float32") * 1.003).astype(dtype)
    safetensors.save_file(weights, folder / "model.safetensors")
    request, _ = request_and_logits(name)
    found, exact, rounded = (
        Engine(*load_decoder(folder, weight_dtype=x), cache_tokens=512).logits(request)
        for x in (None, "float32", "bfloat16")
    )
    assert np.abs(found - exact).max() < 0.01 * np.abs(rounded - exact).max()
