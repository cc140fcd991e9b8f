"""Runs the real models in each compute dtype."""

from __future__ import annotations

from pathlib import Path

import paddle_fusion as pf
from paddle_fusion.models.folder import model_folder
from paddle_fusion.models.smolvlm import DEFAULT_MODEL
from tools.benchmarks import generation, generators

READER = "ibm-granite/granite-docling-258M"

# How far each mode may be above float32.
PERPLEXITY_PERCENT = {"bfloat16": 0.2, "int8": 1.5}


def weights_for(compute: str) -> str:
    # Both models are published in bfloat16, so that loses nothing.
    return "bfloat16" if compute == "float32" else compute


def read(folder: Path, compute: str) -> dict[tuple[str, int], str]:
    """The text of each page, by its file and number."""
    dtypes = weights_for(compute), compute
    results = pf.documents.convert(folder, to="text", weight_dtype=dtypes[0], compute_dtype=dtypes[1])
    return {(x.input, x.page): x.text for x in results if x.page}


def perplexity(compute: str, passages: int = 4) -> float:
    """SmolVLM-256M's, on passages of 512 tokens, as the generation benchmark measures it."""
    job = generation.prepare(model_folder(DEFAULT_MODEL), pf.get_num_threads(), 0, passages)
    return generators.Fused(job, weights_for(compute), compute).predict_text()[0]
