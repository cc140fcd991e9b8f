"""Loads Hugging Face checkpoints of the supported model families for the engine."""

from __future__ import annotations

import os

from paddle_fusion.core import checks
from paddle_fusion.models.decoder import load_decoder
from paddle_fusion.models.folder import model_config, model_folder
from paddle_fusion.models.paddleocr_vl.model import PaddleOCRVL
from paddle_fusion.models.smolvlm import DEFAULT_MODEL as DEFAULT_MODEL
from paddle_fusion.models.smolvlm.model import SmolVLM
from paddle_fusion.models.vlm import VLM

__all__ = ["VLM", "SmolVLM", "load", "load_decoder"]

_VLMS: list[type[VLM]] = [PaddleOCRVL, SmolVLM]


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    weight_dtype: str | None = None,
    compute_dtype: str | None = None,
) -> VLM:
    """A vision-language model from a folder or the Hugging Face Hub. Its `model_type` picks the family.

    The dtypes are `FusedLinear`'s, and with neither the weights are bfloat16.
    """
    return family_of(name_or_folder)(name_or_folder, weight_dtype=weight_dtype, compute_dtype=compute_dtype)


def family_of(name_or_folder: str | os.PathLike[str]) -> type[VLM]:
    classes = {model_type: cls for cls in _VLMS for model_type in cls.model_types}
    model_type = model_config(model_folder(name_or_folder))["model_type"]
    checks.choice(f"the model_type of {name_or_folder}", model_type, list(classes))
    return classes[model_type]
