"""Writes a PaddleOCR-VL model of any size as a folder in the published form.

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
from paddle.nn import Layer

from tools.benchmarks import patched_models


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
}
_VISION_SETTINGS = {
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


def write_model(folder: Path, quick: bool) -> None:
    family, job = patched_models.OCR_VL, patched_models.Job((0, 0), 8 if quick else 1, 1, 1)
    depths = (1, 1) if quick else (family.text[0], family.vision_layers[0])
    model = patched_models.build(family, job, *depths)
    write_folder(folder, model, patched_models.ocr_vl_config(job.shrink, *depths))


def write_folder(folder: Path, model: Layer, config: dict[str, Any], release: Release = V1) -> None:
    """`config` holds the model's sizes and token ids."""
    _write_weights(folder, model)
    _write_tokenizer(folder, config["vocab_size"])
    vision = _VISION_SETTINGS | config["vision_config"]
    _write_json(folder / "config.json", _SETTINGS | config | {"vision_config": vision})
    stop = {key: config[key] for key in ("eos_token_id", "pad_token_id")}
    _write_json(folder / "generation_config.json", stop | {"use_cache": False})
    pixels = {"min_pixels": release.min_pixels, "max_pixels": release.max_pixels}
    patches = {"patch_size": 14, "merge_size": 2, "temporal_patch_size": 1}
    values = {"resample": 3, "rescale_factor": 1 / 255, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    _write_json(folder / "preprocessor_config.json", pixels | patches | values)
    _write_json(folder / "processor_config.json", {"processor_class": "PaddleOCRVLProcessor"})
    (folder / "inference.yml").write_text(f"Global:\n  model_name: {release.name}\n")
    (folder / "chat_template.jinja").write_text(_template(release))


def _template(release: Release) -> str:
    question = f"User: {_IMAGE_START}{_IMAGE}{_IMAGE_END}" + "{{ messages[0].content[1].text }}"
    return _BEGIN + question + "{{ " + json.dumps("\n" + release.prompt_end) + " }}"


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content))


def _write_weights(folder: Path, model: Layer) -> None:
    from safetensors.numpy import save_file

    transposed, weights = model.get_transpose_weight_keys(), {}
    for name, x in model.get_hf_state_dict().items():
        rounded = x.numpy().astype(ml_dtypes.bfloat16)
        weights[name] = np.ascontiguousarray(rounded.T if name in transposed else rounded)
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
