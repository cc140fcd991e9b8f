"""Runs the real models in each mode of arithmetic."""

from __future__ import annotations

from collections.abc import Iterable

import paddle_fusion as pf
from paddle_fusion.engine import Engine
from paddle_fusion.models import load
from paddle_fusion.models.folder import model_folder
from paddle_fusion.models.smolvlm import DEFAULT_MODEL
from tools.accuracy.pages import Page
from tools.benchmarks import generation, generators

READER = "ibm-granite/granite-docling-258M"
QUESTION = "Convert this page to docling."
MAX_NEW_TOKENS = 400  # well above any page's length: it only ends a reading that loops

# How far each mode may be above float32.
ERROR_RATE_POINTS = 0.2
PERPLEXITY_PERCENT = {"bfloat16": 0.2, "int8": 1.5}


def weights_for(compute: str) -> str:
    # Both models are published in bfloat16, so that loses nothing.
    return "bfloat16" if compute == "float32" else compute


def read(pages: Iterable[Page], compute: str) -> list[str]:
    """granite-docling's reading of each page, with its markup."""
    model = load(READER, weight_dtype=weights_for(compute), compute_dtype=compute)
    requests = [
        model.request(page.image, QUESTION, split=True, max_new_tokens=MAX_NEW_TOKENS) for page in pages
    ]
    answers = Engine(model.spec, model.weights).generate(requests)
    return [model.decode(answer.tokens) for answer in answers]


def perplexity(compute: str, passages: int = 4) -> float:
    """SmolVLM-256M's, on passages of 512 tokens, as the generation benchmark measures it."""
    job = generation.prepare(model_folder(DEFAULT_MODEL), pf.get_num_threads(), 0, passages)
    return generators.Fused(job, weights_for(compute), compute).predict_text()[0]
