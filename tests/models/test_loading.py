"""Finding a model's files, and reading its config and weights."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from paddle_fusion.engine import Engine, Request
from paddle_fusion.models import SmolVLM, load_decoder
from paddle_fusion.models.folder import model_folder
from paddle_fusion.models.smolvlm.config import read_config

EMBEDDING = "model.text_model.embed_tokens.weight"


def logits(folder):
    model = SmolVLM(folder, weight_dtype="float32")
    return Engine(model.spec, model.weights).logits(Request([5, 80, 200]))


@pytest.fixture
def weights(tiny_folder):
    return load_file(tiny_folder / "model.safetensors")


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("model_type", "gpt2", "is a gpt2 model; expected a SmolVLM"),
        ("quantization_config", {"bits": 4}, "config.quantization_config is"),
        ("text_config", 3, "text_config is 3; expected a loaded config"),
        ("text_config.model_type", "gpt2", "text_config.model_type is 'gpt2'; expected .*llama"),
        ("text_config.hidden_act", "gelu", "text_config.hidden_act is 'gelu'"),
        ("text_config.num_hidden_layers", 0, "text_config.num_hidden_layers is 0"),
        ("text_config.num_hidden_layers", 3, "the checkpoint has no model.text_model.layers.2"),
        ("text_config.attention_bias", True, "the checkpoint has no .*q_proj.bias"),
        ("text_config.intermediate_size", 80, r"gate_proj.weight has shape \[96, 64\]; expected \[80, 64\]"),
        ("vision_config.hidden_act", "relu", "vision_config.hidden_act is 'relu'"),
        ("vision_config.num_attention_heads", 3, "expected a divisor of 40"),
        ("vision_config.image_size", 64, "max_image_size is 32; expected 64"),
        ("scale_factor", 3, "scale_factor is 3; expected a divisor of 4"),
        ("image_token_id", 7, "image_token_id is 7; expected 256"),
    ],
)
def test_a_config_that_cannot_be_obeyed_is_refused_by_name(edited, field, value, message):
    with pytest.raises(ValueError, match=message):
        SmolVLM(edited(**{field: value}))


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "model.safetensors", "preprocessor_config.json"]
)
def test_a_damaged_or_missing_file_is_named(edited, name):
    path = edited() / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"cannot read .*{name}"):
        SmolVLM(path.parent)
    path.unlink()
    with pytest.raises(ValueError, match=name):
        SmolVLM(path.parent)


def test_the_defaults_are_those_of_transformers(tmp_path):
    transformers = pytest.importorskip("transformers", reason="needs the extra `examples`")
    given = {
        "model_type": "idefics3",
        "text_config": {"model_type": "llama"},
        "vision_config": {"image_size": 64},
    }
    (tmp_path / "config.json").write_text(json.dumps(given))
    ours, theirs = read_config(tmp_path), transformers.AutoConfig.from_pretrained(tmp_path).to_dict()
    for part, count in (("text_config", 14), ("vision_config", 9)):
        shared = ours[part].keys() & theirs[part].keys()
        assert len(shared) == count
        assert {key: ours[part][key] for key in shared} == {key: theirs[part][key] for key in shared}
    assert all(ours[key] == theirs[key] for key in ("scale_factor", "image_token_id", "tie_word_embeddings"))


def test_both_spellings_of_the_rotary_base_are_read(edited, tiny_folder):
    folder = edited(**{"text_config.rope_theta": None})
    assert not np.allclose(logits(folder), logits(tiny_folder))
    edited(**{"text_config.rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}})
    np.testing.assert_array_equal(logits(folder), logits(tiny_folder))


def test_a_tied_head_is_the_embedding_table(edited, weights):
    folder = edited()
    save_file(weights | {"lm_head.weight": weights[EMBEDDING]}, folder / "model.safetensors")
    expected = logits(folder)
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(ValueError, match="the checkpoint has no lm_head"):
        SmolVLM(folder)
    np.testing.assert_array_equal(logits(edited(tie_word_embeddings=True)), expected)


def test_a_tied_embedding_table_may_be_stored_as_the_head(edited, weights):
    folder = edited(tie_word_embeddings=True)
    save_file(weights | {EMBEDDING: weights["lm_head.weight"]}, folder / "model.safetensors")
    expected = logits(folder)
    del weights[EMBEDDING]
    save_file(weights, folder / "model.safetensors")
    np.testing.assert_array_equal(logits(folder), expected)


def test_a_single_file_wins_over_an_index_that_was_left_behind(edited, tiny_folder, weights):
    index = {"weight_map": dict.fromkeys(weights, "model-00001-of-00002.safetensors")}
    (edited() / "model.safetensors.index.json").write_text(json.dumps(index))
    np.testing.assert_array_equal(logits(edited()), logits(tiny_folder))


@pytest.mark.parametrize("loader", [SmolVLM, load_decoder])
def test_an_adapter_is_named_with_or_without_its_base(edited, tmp_path, loader):
    for folder in (edited(), tmp_path):
        (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
        with pytest.raises(ValueError, match=r"LoRA .*adapter_config\.json"):
            loader(folder)


def test_shards_of_any_float_dtype_are_read(edited, tiny_folder, weights):
    folder, names = edited(), list(weights)
    (folder / "model.safetensors").unlink()
    shards = {"float32": names[::2], "float16": names[1::2]}
    for dtype, own in shards.items():
        save_file({name: weights[name].astype(dtype) for name in own}, folder / f"{dtype}.safetensors")
    index = {name: f"{dtype}.safetensors" for dtype, own in shards.items() for name in own}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    np.testing.assert_allclose(logits(folder), logits(tiny_folder), atol=1e-4)


def test_integer_weights_are_refused(edited, weights):
    save_file(weights | {EMBEDDING: weights[EMBEDDING].astype("int8")}, edited() / "model.safetensors")
    with pytest.raises(ValueError, match=f"{EMBEDDING} is stored as I8"):
        SmolVLM(edited())


@pytest.mark.parametrize(
    "missing", [None, "model.safetensors", "generation_config.json", "chat_template.jinja"]
)
def test_only_a_model_that_is_not_whole_in_the_cache_is_downloaded(
    tiny_folder, tmp_path, monkeypatch, missing
):
    repository, commit, downloads = tmp_path / "models--some--model", "0" * 40, []
    snapshot = shutil.copytree(tiny_folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    if missing:
        (snapshot / missing).unlink()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, **_: downloads.append(name) or snapshot
    )
    assert model_folder("some/model") == snapshot
    assert downloads == (["some/model"] if missing else [])
