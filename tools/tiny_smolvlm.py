"""Writes a tiny SmolVLM with seeded random weights, as a complete Hugging Face folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<image>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>"]
VOCABULARY = 256 + len(SPECIAL)
TEXT, VISION, WIDE, HEAD, LAYERS, PATCH, SIDE, MERGE = 64, 40, 96, 16, 2, 8, 4, 2

CONFIG: dict[str, Any] = {
    "model_type": "idefics3",
    "image_token_id": 256,
    "pad_token_id": None,
    "scale_factor": MERGE,
    "tie_word_embeddings": False,
    "text_config": {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": TEXT,
        "intermediate_size": WIDE,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": TEXT // HEAD,
        "num_key_value_heads": 2,
        "head_dim": HEAD,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1000.0,
    },
    "vision_config": {
        "hidden_size": VISION,
        "intermediate_size": WIDE,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 2,
        "image_size": PATCH * SIDE,
        "patch_size": PATCH,
        "layer_norm_eps": 1e-6,
    },
}
_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] | capitalize }}:{% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '<image>' }}{% endfor %}<end_of_utterance>{% endfor %}"
    "Assistant:"
)


def _shapes() -> dict[str, tuple[int, ...]]:
    vision: dict[str, tuple[int, ...]] = {
        "embeddings.patch_embedding": (VISION, 3, PATCH, PATCH),
        "post_layernorm": (VISION,),
    }
    text: dict[str, tuple[int, ...]] = {"embed_tokens": (VOCABULARY, TEXT), "norm": (TEXT,)}
    for i in range(LAYERS):
        vision |= {f"encoder.layers.{i}.layer_norm{n}": (VISION,) for n in "12"}
        vision |= {f"encoder.layers.{i}.self_attn.{n}_proj": (VISION, VISION) for n in ("q", "k", "v", "out")}
        vision[f"encoder.layers.{i}.mlp.fc1"] = (WIDE, VISION)
        vision[f"encoder.layers.{i}.mlp.fc2"] = (VISION, WIDE)
        text |= {f"layers.{i}.{n}_layernorm": (TEXT,) for n in ("input", "post_attention")}
        text |= {f"layers.{i}.self_attn.{n}_proj": (TEXT, TEXT) for n in "qo"}
        text |= {f"layers.{i}.self_attn.{n}_proj": (2 * HEAD, TEXT) for n in "kv"}
        text |= {f"layers.{i}.mlp.{n}_proj": (WIDE, TEXT) for n in ("gate", "up")}
        text[f"layers.{i}.mlp.down_proj"] = (TEXT, WIDE)
    return {
        **{f"model.vision_model.{name}.weight": shape for name, shape in vision.items()},
        **{f"model.vision_model.{name}.bias": shape[:1] for name, shape in vision.items()},
        **{f"model.text_model.{name}.weight": shape for name, shape in text.items()},
        "model.vision_model.embeddings.position_embedding.weight": (SIDE**2, VISION),
        "model.connector.modality_projection.proj.weight": (TEXT, VISION * MERGE**2),
        "lm_head.weight": (VOCABULARY, TEXT),
    }


def _weights() -> dict[str, np.ndarray]:
    random, weights = np.random.RandomState(0), {}  # the one stream that NumPy promises never to change
    for name, shape in _shapes().items():
        mean = 1 if name.endswith("weight") and len(shape) == 1 else 0
        spread = np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.2
        weights[name] = random.normal(mean, spread, shape).astype("float32").astype(ml_dtypes.bfloat16)
    return weights


def _tokenizer() -> Tokenizer:
    """One token for each byte."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def write(folder: Path) -> Path:
    settings = {
        "config": CONFIG,
        "generation_config": {"eos_token_id": 257},
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": SPECIAL[1]},
        "processor_config": {"processor_class": "Idefics3Processor", "image_seq_len": (SIDE // MERGE) ** 2},
        "preprocessor_config": {
            "image_processor_type": "Idefics3ImageProcessor",
            "max_image_size": {"longest_edge": PATCH * SIDE},
            "size": {"longest_edge": 2 * PATCH * SIDE},
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in settings.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    _tokenizer().save(str(folder / "tokenizer.json"))
    save_file(_weights(), folder / "model.safetensors", {"format": "pt"})
    return folder
