"""Finds the folder that holds a model's files, and downloads it only if the cache lacks some of them."""

from __future__ import annotations

import json
import os
from pathlib import Path

from paddle_fusion.core.config import Config

_DOWNLOADED = ["*.json", "*.jinja", "*.safetensors"]
_NESTED = "PaddleOCR-VL-0.9B"  # beside the layout model, in PaddleX's download of 1.0
# A whole model has its weights, and a file from each of these groups.
_NEEDED = (
    ("generation_config.json",),
    ("tokenizer.json",),
    ("tokenizer_config.json",),
    ("preprocessor_config.json", "processor_config.json"),
    ("chat_template.jinja", "chat_template.json"),
)


def model_folder(name_or_folder: str | os.PathLike[str]) -> Path:
    name = os.fspath(name_or_folder)
    if os.path.isdir(folder := os.path.expanduser(name)):
        inner = Path(folder, _NESTED)
        return inner if inner.is_dir() and not Path(folder, "config.json").exists() else Path(folder)

    import huggingface_hub as hub

    try:
        config = hub.try_to_load_from_cache(name, "config.json")
        if isinstance(config, str) and _is_whole(Path(config).parent):
            return Path(config).parent
        return Path(hub.snapshot_download(name, allow_patterns=_DOWNLOADED))
    except Exception as error:  # the hub's HTTP library, and so its errors, vary by version
        raise ValueError(f"{name} is no folder, and cannot be downloaded: {error}") from error


def model_config(folder: Path) -> Config:
    """config.json, unless the folder holds weights that would be read wrongly."""
    if (folder / "adapter_config.json").is_file():
        raise ValueError(
            f"{folder} holds a LoRA or other PEFT adapter (adapter_config.json); "
            "expected merged weights, as PEFT's merge_and_unload gives them"
        )
    config = read_json(folder / "config.json")
    if not config.get("model_type"):
        raise ValueError(f"{folder} has no config.json with a model_type; expected Hugging Face's format")
    for key in ("quantization_config", "transformers_weights"):
        if value := config.get(key):
            raise ValueError(f"config.{key} is {value!r}; expected plain float weights in model.safetensors")
    return config


def weight_files(folder: Path) -> list[Path]:
    """A single file comes first: saving one over shards may leave their index behind."""
    single = folder / "model.safetensors"
    shards = {} if single.is_file() else read_json(folder / f"{single.name}.index.json").get("weight_map", {})
    return [folder / name for name in sorted(set(shards.values()))] or [single]


def read_json(path: Path) -> Config:
    """The object in a file, which is empty if there is no such file."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}; expected a JSON object")
    return content


def _is_whole(folder: Path) -> bool:
    has_settings = all(any((folder / name).is_file() for name in group) for group in _NEEDED)
    return has_settings and all(path.is_file() for path in weight_files(folder))
