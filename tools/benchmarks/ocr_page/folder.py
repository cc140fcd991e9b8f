"""Writes the random-weight PaddleOCR-VL checkpoint that the benchmark loads."""

from __future__ import annotations

from pathlib import Path

from tools import paddleocr_vl_folder as folders


def write_model(folder: Path, quick: bool) -> None:
    """Its stop token is past the vocabulary, so that every answer runs to its limit."""
    config = folders.TINY if quick else folders.FULL
    folders.write(folder, config | {"eos_token_id": config["vocab_size"]})
