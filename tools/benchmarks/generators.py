"""The implementations that the generation benchmark compares, each in its own process to measure memory."""

from __future__ import annotations

import re
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Job:
    folder: Path
    config: dict[str, Any]
    threads: int
    ids: list[int]
    tiles: np.ndarray
    new_tokens: int
    passages: list[list[int]]


class Generator(ABC):
    job: Job

    @abstractmethod
    def timed_tokens(self) -> list[tuple[int, float]]:
        """Each greedy token, with the clock when it came."""

    @abstractmethod
    def logits(self, ids: list[int]) -> np.ndarray:
        """The decoder's logits after each of `ids`."""

    def generate(self) -> tuple[list[int], float, float]:
        """Returns the tokens, the seconds to the first, and the tokens per second after it."""
        start = time.perf_counter()
        tokens, times = zip(*self.timed_tokens(), strict=True)
        return list(tokens), times[0] - start, (len(times) - 1) / (times[-1] - times[0])

    def peak_bytes(self) -> int:
        # getrusage would start from the parent's peak.
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    def predict_text(self) -> tuple[float, np.ndarray]:
        """Returns the perplexity of the passages, and the likeliest next token at each of their positions."""
        losses, choices = [], []
        for ids in self.job.passages:
            logits = self.logits(ids[:-1]).astype("float64")
            logits -= logits.max(1, keepdims=True)
            losses.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), ids[1:]])
            choices.append(logits.argmax(1))
        return float(np.exp(np.concatenate(losses).mean())), np.concatenate(choices)


class Fused(Generator):
    def __init__(self, job: Job, weights: str, compute: str | None = None) -> None:
        import paddle_fusion as pf
        from paddle_fusion.engine import Engine
        from paddle_fusion.models import SmolVLM

        pf.set_num_threads(job.threads)
        self.job, self.model = job, SmolVLM(job.folder, weight_dtype=weights, compute_dtype=compute)
        self.engine = Engine(self.model.spec, self.model.weights, batch_size=1)

    def timed_tokens(self) -> list[tuple[int, float]]:
        import paddle

        from paddle_fusion.engine import Request

        request = Request(
            self.job.ids,
            embeddings=paddle.concat([self.model.tower(tile) for tile in self.job.tiles]),
            image_token=self.model.processor.image_token,
            max_new_tokens=self.job.new_tokens,
        )
        return [(answer.tokens[-1], time.perf_counter()) for _, answer in self.engine.stream([request])]

    def logits(self, ids: list[int]) -> np.ndarray:
        from paddle_fusion.engine import Request

        return self.engine.logits(Request(ids))


class PyTorch(Generator):
    def __init__(self, job: Job) -> None:
        import torch
        from transformers import AutoModelForImageTextToText

        torch.set_num_threads(job.threads)
        torch.set_grad_enabled(False)
        self.job, self.tensor = job, torch.tensor
        self.model = AutoModelForImageTextToText.from_pretrained(job.folder, dtype=torch.float32)
        self.model.generation_config.eos_token_id = None

    def timed_tokens(self) -> list[tuple[int, float]]:
        times: list[float] = []
        sequences = self.model.generate(
            input_ids=self.tensor([self.job.ids]),
            pixel_values=self.tensor(self.job.tiles[None]),
            do_sample=False,
            max_new_tokens=self.job.new_tokens,
            streamer=SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None),
        )
        # The streamer is given the prompt first.
        return list(zip(sequences[0, len(self.job.ids) :].tolist(), times[1:], strict=True))

    def logits(self, ids: list[int]) -> np.ndarray:
        return self.model(input_ids=self.tensor([ids])).logits[0].numpy()


_generator: Generator  # in a contender's process


def start(name: str, job: Job) -> None:
    """Loads "pytorch", or our model with weights of the dtype `name`."""
    global _generator
    _generator = PyTorch(job) if name == "pytorch" else Fused(job, name)


def call(method: str) -> Any:
    return getattr(_generator, method)()
