"""Writes a PaddleOCR-VL model of any size, with seeded random weights, as a folder in the published form.

The file names, tensor names, settings, special tokens and prompt are the published ones. The vocabulary is
made up, so token ids differ. The four `.py` files for Transformers' remote code are left out.
"""

from __future__ import annotations

import json
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class Release:
    name: str
    min_pixels: int
    max_pixels: int
    prompt_end: str


V1 = Release("PaddleOCR-VL-0.9B", 147_384, 2_822_400, "Assistant: ")
V1_6 = Release("PaddleOCR-VL-1.6-0.9B", 112_896, 1_003_520, "Assistant:\n")
NAME = V1.name

_SETTINGS = {
    "architectures": ["PaddleOCRVLForConditionalGeneration"],
    "model_type": "paddleocr_vl",
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "use_bias": False,
    "use_cache": False,
    "pad_token_id": 0,
    "image_token_id": 5,
    "video_token_id": 6,
    "vision_start_token_id": 7,
    "vision_end_token_id": 3,
}
_VISION_SETTINGS = {
    "architectures": ["PaddleOCRVisionModel"],
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
    "patch_size": 14,
    "spatial_merge_size": 2,
}

_BEGIN, _IMAGE = "<|begin_of_sentence|>", "<|IMAGE_PLACEHOLDER|>"
_IMAGE_START, _IMAGE_END = "<|IMAGE_START|>", "<|IMAGE_END|>"
# The order gives the image, video and image-start tokens the ids 5, 6 and 7, as the models' configs do.
_SPECIAL = ["<unk>", "<s>", "</s>", _IMAGE_END, _BEGIN, _IMAGE, "<|video_pad|>", _IMAGE_START]
_TABLE_CELLS = ["<ecel>", "<fcel>", "<xcel>", "<lcel>", "<ucel>", "<nl>"]  # not special: decoding keeps them
_ADDED = _SPECIAL + _TABLE_CELLS
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
# With these words as single tokens, the prompt for `OCR:` is as long as the published one.
_MERGES = [(word[:n], word[n]) for word in ("User", "CR", "Assistant") for n in range(1, len(word))]


FULL: dict[str, Any] = {
    "vocab_size": 103424,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 18,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "rope_scaling": {"type": "default", "rope_type": "default", "mrope_section": [16, 24, 24]},
    "eos_token_id": 2,
    "vision_config": {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "image_size": 384,
    },
}
TINY: dict[str, Any] = FULL | {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "head_dim": 24,
    "rope_scaling": FULL["rope_scaling"] | {"mrope_section": [2, 5, 5]},
    "vision_config": {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 112,
    },
}


def write(folder: Path, config: dict[str, Any] = TINY, release: Release = V1) -> Path:
    """`config` holds the model's sizes."""
    folder.mkdir(parents=True, exist_ok=True)
    _write_weights(folder, config)
    _write_tokenizer(folder, config["vocab_size"])
    vision = _VISION_SETTINGS | config["vision_config"]
    _write_json(folder / "config.json", _SETTINGS | config | {"vision_config": vision})
    stop = {"eos_token_id": config["eos_token_id"], "pad_token_id": 0}
    _write_json(folder / "generation_config.json", stop | {"use_cache": False})
    pixels = {"min_pixels": release.min_pixels, "max_pixels": release.max_pixels}
    patches = {"patch_size": 14, "merge_size": 2, "temporal_patch_size": 1}
    values = {"resample": 3, "rescale_factor": 1 / 255, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    values |= {"image_processor_type": "PaddleOCRVLImageProcessor"}
    _write_json(folder / "preprocessor_config.json", pixels | patches | values)
    _write_json(folder / "processor_config.json", {"processor_class": "PaddleOCRVLProcessor"})
    (folder / "inference.yml").write_text(f"Global:\n  model_name: {release.name}\n")
    (folder / "chat_template.jinja").write_text(_template(release))
    return folder


def _template(release: Release) -> str:
    """As in the published ones, a turn's images come before its texts."""
    cue, newline = ("{{ " + json.dumps(text) + " }}" for text in (release.prompt_end, "\n"))
    each = "{% for part in message['content'] %}{% if part['type'] == 'KIND' %}BODY{% endif %}{% endfor %}"
    images = each.replace("KIND", "image").replace("BODY", _IMAGE_START + _IMAGE + _IMAGE_END)
    texts = each.replace("KIND", "text").replace("BODY", "{{ part['text'] }}")
    turns = {
        "user": f"User: {images}{texts}{newline}",
        "assistant": f"{cue}{texts}</s>",
        "system": texts + newline,
    }
    cases = "".join(f"{{% if message['role'] == '{role}' %}}{x}{{% endif %}}" for role, x in turns.items())
    return _BEGIN + "{% for message in messages %}" + cases + "{% endfor %}" + cue


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content))


def _shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    vision, size = config["vision_config"], config["head_dim"]
    width, inner, words = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    q, kv = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    plain: dict[str, tuple[int, ...]] = {"model.embed_tokens": (words, width), "lm_head": (words, width)}
    plain["model.norm"] = (width,)
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        plain |= {f"{layer}.{x}_layernorm": (width,) for x in ("input", "post_attention")}
        plain |= {f"{layer}.self_attn.{x}_proj": (n, width) for x, n in zip("qkv", (q, kv, kv), strict=True)}
        plain |= {f"{layer}.mlp.{x}_proj": (inner, width) for x in ("gate", "up")}
        plain |= {f"{layer}.self_attn.o_proj": (width, q), f"{layer}.mlp.down_proj": (width, inner)}

    tower, hidden, inner = "visual.vision_model", vision["hidden_size"], vision["intermediate_size"]
    plain[f"{tower}.embeddings.position_embedding"] = ((vision["image_size"] // 14) ** 2, hidden)
    plain[f"{tower}.embeddings.packing_position_embedding"] = (32768, hidden)  # unused, as the head is
    biased: dict[str, tuple[int, ...]] = {f"{tower}.embeddings.patch_embedding": (hidden, 3, 14, 14)}
    biased |= dict.fromkeys(
        (f"{tower}.post_layernorm", f"{tower}.head.layernorm", "mlp_AR.pre_norm"), (hidden,)
    )
    biased |= {"mlp_AR.linear_1": (4 * hidden, 4 * hidden), "mlp_AR.linear_2": (width, 4 * hidden)}
    biased[f"{tower}.head.attention.out_proj"] = (hidden, hidden)
    blocks = [f"{tower}.encoder.layers.{i}" for i in range(vision["num_hidden_layers"])]
    for block in blocks:
        biased |= {f"{block}.layer_norm{n}": (hidden,) for n in "12"}
        biased |= {f"{block}.self_attn.{x}_proj": (hidden, hidden) for x in ("q", "k", "v", "out")}
    for block in (*blocks, f"{tower}.head"):
        biased |= {f"{block}.mlp.fc1": (inner, hidden), f"{block}.mlp.fc2": (hidden, inner)}
    return {
        **{f"{name}.weight": shape for name, shape in (plain | biased).items()},
        **{f"{name}.bias": shape[:1] for name, shape in biased.items()},
        f"{tower}.head.probe": (1, 1, hidden),
        f"{tower}.head.attention.in_proj_weight": (3 * hidden, hidden),
        f"{tower}.head.attention.in_proj_bias": (3 * hidden,),
    }


def _write_weights(folder: Path, config: dict[str, Any]) -> None:
    """Large enough that every term moves the logits. Repeating one random block is quick at full size."""
    from safetensors.numpy import save_file

    random, weights = np.random.RandomState(0), {}
    block = random.standard_normal(1_000_003).astype("float32")
    for name, shape in _shapes(config).items():
        values = np.roll(block, random.randint(len(block)))[: np.prod(shape)]
        mean = float(name.endswith(".weight") and len(shape) == 1)
        spread = 0.2 if len(shape) == 1 else 0.1 if "embed_tokens" in name else np.prod(shape[1:]) ** -0.5
        weights[name] = np.resize((mean + spread * values).astype(ml_dtypes.bfloat16), shape)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _write_tokenizer(folder: Path, size: int) -> None:
    pieces = [*_ADDED, *_BYTES, *f"▁:{string.ascii_letters}", *map("".join, _MERGES)]
    if size < len(pieces):
        raise ValueError(f"vocab_size is {size}; expected at least {len(pieces)}")
    pieces += [f"▁{index}" for index in range(len(pieces), size)]
    _write_sentencepiece(folder / "tokenizer.model", pieces)
    _write_fast_tokenizer(folder / "tokenizer.json", pieces)

    roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    special = roles | {"cls_token": _BEGIN, "additional_special_tokens": _SPECIAL[3:]}
    added = {i: {"content": x, "special": x in _SPECIAL, "normalized": False} for i, x in enumerate(_ADDED)}
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False, "add_eos_token": False}
    _write_json(folder / "special_tokens_map.json", special)
    _write_json(folder / "added_tokens.json", {token: _ADDED.index(token) for token in _ADDED[3:]})
    _write_json(folder / "tokenizer_config.json", special | settings | {"added_tokens_decoder": added})


def _write_sentencepiece(path: Path, pieces: list[str]) -> None:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto(
        trainer_spec={"model_type": "BPE", "byte_fallback": True},
        normalizer_spec={"name": "identity", "add_dummy_prefix": False, "remove_extra_whitespaces": False},
    )
    kinds = dict.fromkeys(_ADDED, "USER_DEFINED") | dict.fromkeys(_BYTES, "BYTE")
    kinds |= {"<unk>": "UNKNOWN", "<s>": "CONTROL", "</s>": "CONTROL"}
    for index, piece in enumerate(pieces):
        model.pieces.add(piece=piece, score=-index, type=kinds.get(piece, "NORMAL"))
    path.write_bytes(model.SerializeToString())


def _write_fast_tokenizer(path: Path, pieces: list[str]) -> None:
    from tokenizers import Tokenizer, decoders, models, normalizers

    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, _MERGES, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.add_tokens(_TABLE_CELLS)
    tokenizer.save(str(path))
