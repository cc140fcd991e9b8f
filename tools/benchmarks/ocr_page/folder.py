"""Writes a PaddleOCR-VL model as the folder that PaddleX loads, with a made-up tokenizer."""

from __future__ import annotations

import io
import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from tools.benchmarks import patched_models

NAME = "PaddleOCR-VL-0.9B"
_SYMBOLS = [  # their ids are 3 to 7
    "<|IMAGE_END|>",
    "<|UNUSED|>",
    "<|IMAGE_PLACEHOLDER|>",
    "<|video_pad|>",
    "<|IMAGE_START|>",
]
_TEMPLATE = "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>{{ messages[0].content[1].text }}"


def write_model(folder: Path, quick: bool) -> None:
    family, job = patched_models.OCR_VL, patched_models.Job((0, 0), 8 if quick else 1, 1, 1)
    depths = (1, 1) if quick else (family.text[0], family.vision_layers[0])
    model = patched_models.build(family, job, *depths)
    write_folder(folder, model, patched_models.ocr_vl_config(job.shrink, *depths))


def write_folder(folder: Path, model: Any, config: dict[str, Any]) -> None:
    """The weights are bfloat16, as the published ones are."""
    from safetensors.numpy import save_file

    transposed, weights = model.get_transpose_weight_keys(), {}
    for name, x in model.get_hf_state_dict().items():
        narrow = x.numpy().astype(ml_dtypes.bfloat16)
        weights[name] = np.ascontiguousarray(narrow.T if name in transposed else narrow)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text("{}")
    (folder / "inference.yml").write_text(f"Global:\n  model_name: {NAME}\n")
    (folder / "tokenizer.model").write_bytes(_tokenizer(config["vocab_size"]))
    (folder / "tokenizer_config.json").write_text("{}")
    (folder / "chat_template.jinja").write_text(_TEMPLATE)


def _tokenizer(size: int) -> bytes:
    import sentencepiece
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    rng, trained = np.random.default_rng(0), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=("".join(rng.choice(list("abcdefghijOCR:"), 4)) for _ in range(500)),
        model_writer=trained,
        model_type="bpe",
        vocab_size=128,
        user_defined_symbols=_SYMBOLS,
        minloglevel=2,
    )
    model = ModelProto.FromString(trained.getvalue())
    for index in range(len(model.pieces), size):
        model.pieces.add(piece=f"▁{index}", score=-index)
    return bytes(model.SerializeToString())
