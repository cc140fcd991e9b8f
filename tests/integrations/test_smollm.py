"""Real SmolLM2-135M-Instruct weights give the same greedy text patched and unpatched."""

import json
from pathlib import Path

import paddle
import pytest

from tests.integrations.tiny import assert_close, generate, patched

pytestmark = [pytest.mark.model, pytest.mark.integration]

QUESTIONS = [
    "What is the capital of France?",
    "Name the three primary colours, and say why they are called so.",
]
SETTINGS = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
    "rms_norm_eps rope_theta bos_token_id eos_token_id pad_token_id tie_word_embeddings"
)


@pytest.fixture(scope="module")
def folder():
    from huggingface_hub import snapshot_download

    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))


def in_paddlex(folder):
    """As a Qwen2, which with zero biases is a Llama."""
    import ml_dtypes  # noqa: F401 (gives NumPy its bfloat16)
    from paddlex.inference.models.doc_vlm.modeling.qwen2 import Qwen2Config, Qwen2ForCausalLM
    from safetensors.numpy import load_file

    config = json.loads((folder / "config.json").read_text())
    model = Qwen2ForCausalLM(Qwen2Config(**{name: config[name] for name in SETTINGS.split()}))
    parameters = model.state_dict()
    for name, weight in load_file(folder / "model.safetensors").items():
        weight = weight.T if "_proj" in name else weight
        parameters[name.replace("model.", "qwen2.", 1)].set_value(weight.astype("float32", order="C"))
    return model


def in_paddleformers(folder):
    from paddleformers.transformers import LlamaForCausalLM

    model = LlamaForCausalLM.from_pretrained(str(folder), dtype="float32", convert_from_hf=True)
    model.config.fuse_rms_norm = False  # or the unpatched model would crash on a CPU
    model.model.embed_tokens._padding_idx = None  # SmolLM2 pads with its end-of-turn token
    return model


@pytest.mark.parametrize("load", [in_paddlex, in_paddleformers])
def test_the_same_greedy_text(load, folder):
    from tokenizers import Tokenizer

    model, tokenizer = load(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    model.eval()
    tokenizer.enable_padding(direction="left", pad_id=2)
    rows = tokenizer.encode_batch(
        [f"<|im_start|>user\n{x}<|im_end|>\n<|im_start|>assistant\n" for x in QUESTIONS]
    )
    inputs = {
        "input_ids": paddle.to_tensor([row.ids for row in rows]),
        "attention_mask": paddle.to_tensor([row.attention_mask for row in rows]),
    }

    def answers():
        ids, steps = generate(model, inputs, max_new_tokens=20, decode_strategy="greedy_search")
        return tokenizer.decode_batch(ids.tolist()), steps

    texts, steps = answers()
    assert texts[0].startswith("The capital of France is Paris.")
    for weight_dtype in (None, "bfloat16"):  # the weights are published in bfloat16, so it loses nothing
        patched(model, weight_dtype)
        found_texts, found_steps = answers()
        assert found_texts == texts
        assert_close(found_steps, steps)
