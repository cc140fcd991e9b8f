"""Runs the real models in each mode of arithmetic."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from transformers import AutoConfig, AutoProcessor, GenerationConfig

import paddle_fusion as pf
from examples.smolvlm import DEFAULT_MODEL, prompt
from examples.smolvlm.checkpoint import Checkpoint
from examples.smolvlm.model import SmolVLM
from tools.accuracy.pages import Page
from tools.benchmarks import generation, generators

READER = "ibm-granite/granite-docling-258M"
QUESTION = "Convert this page to docling."
MAX_NEW_TOKENS = 400  # well above any page's length: it only ends a reading that loops

# How far each mode may be above float32.
ERROR_RATE_POINTS = 0.2
PERPLEXITY_PERCENT = {"bfloat16": 0.2, "int8": 1.5}


def checkpoint(folder: Path, compute: str) -> Checkpoint:
    if compute == "float32":  # both models are published in bfloat16, so this loses nothing
        return Checkpoint(folder, "bfloat16")
    return Checkpoint(folder, compute, compute_dtype=compute)


def read(pages: Iterable[Page], compute: str) -> Iterator[str]:
    """granite-docling's reading of each page, with its markup."""
    folder = prompt.model_folder(READER)
    processor = AutoProcessor.from_pretrained(folder)
    model = SmolVLM(checkpoint(folder, compute), AutoConfig.from_pretrained(folder).to_dict())
    stop = GenerationConfig.from_pretrained(folder).eos_token_id
    for page in pages:
        ids, tiles = prompt.encode(processor, page.image, QUESTION, split=True)
        tokens = model.generate(ids, tiles, stop if isinstance(stop, list) else [stop])
        yield processor.tokenizer.decode(list(islice(tokens, MAX_NEW_TOKENS)))


class _Predictor(generators.Fused):
    def __init__(self, job: generators.Job, compute: str) -> None:
        self.job, self.model = job, SmolVLM(checkpoint(job.folder, compute), job.config)


def perplexity(compute: str, passages: int = 4) -> float:
    """SmolVLM-256M's, on passages of 512 tokens, as the generation benchmark measures it."""
    job = generation.prepare(prompt.model_folder(DEFAULT_MODEL), pf.get_num_threads(), 0, passages)
    return _Predictor(job, compute).predict_text()[0]
