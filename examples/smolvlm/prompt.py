"""Finds the model's files, and turns an image and a question into its inputs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from PIL import Image, ImageOps


def model_folder(name_or_folder: str) -> Path:
    if (folder := Path(name_or_folder).expanduser()).is_dir():
        return folder
    patterns = ["*.json", "*.jinja", "*.txt", "*.safetensors"]
    try:
        return Path(snapshot_download(name_or_folder, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise ValueError(f"{name_or_folder} is no folder, and cannot be downloaded: {error}") from error


def read_image(path: Path) -> Image.Image:
    """The image as a viewer shows it: upright, with 8 bits a channel."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read the image {path}: {reason}") from error
    if image.mode.startswith("I;16"):  # Pillow's own conversion would clip it to white
        return Image.fromarray((np.asarray(image) >> 8).astype("uint8"))
    return image


def encode(
    processor: Any, image: Image.Image, question: str, split: bool = False
) -> tuple[list[int], np.ndarray]:
    """Returns the prompt's ids and its image tiles, [tiles, 3, height, width]."""
    content = [{"type": "image"}, {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[image], do_image_splitting=split, return_tensors="np")
    return inputs["input_ids"][0].tolist(), inputs["pixel_values"][0]
