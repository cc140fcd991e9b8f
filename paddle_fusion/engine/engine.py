"""Continuous batching of requests on one model."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
import paddle

from paddle_fusion.core import checks
from paddle_fusion.core.tensors import FLOAT_DTYPES, to_device_of
from paddle_fusion.engine.draft import Drafter
from paddle_fusion.engine.prompt import checked_prompt
from paddle_fusion.engine.request import Generation, Request
from paddle_fusion.engine.scheduler import Scheduler
from paddle_fusion.engine.sequence import Sequence
from paddle_fusion.engine.spec import DecoderSpec
from paddle_fusion.engine.step import Stepper
from paddle_fusion.engine.weights import DecoderWeights, bind, compute_dtype_of
from paddle_fusion.nn.paged_cache import PagedKVCache
from paddle_fusion.rotary.embedding import RotaryEmbedding, position_axes


class Engine:
    """Runs up to `batch_size` requests at once, on the device that holds the weights.

    A finished request leaves the batch and a waiting one enters. The cache has room for `cache_tokens` in
    all, in pages of `page_size`, and requests wait for it. A step prefills at most `chunk_size`
    tokens. `dtype` is the activations'. Any thread may call any method.

    With `speculate`, a step also checks guesses at the next tokens, wherever that changes no bit: on the
    `cpu` backend. "always" does so on any backend.
    """

    def __init__(
        self,
        spec: DecoderSpec,
        weights: DecoderWeights,
        *,
        batch_size: int = 32,
        cache_tokens: int = 32768,
        page_size: int = 64,
        chunk_size: int = 512,
        dtype: object = "float32",
        speculate: bool | Literal["always"] = True,
    ) -> None:
        checks.sizes(page_size=page_size, chunk_size=chunk_size)
        if not (isinstance(speculate, bool | np.bool_) or speculate == "always"):
            raise ValueError(f"speculate is {speculate!r}; expected True, False or 'always'")
        self._speculate = speculate
        self.spec, self._page_size, self._chunk_size = spec, page_size, chunk_size
        self._rotaries = [RotaryEmbedding(**rope) for rope in (spec.rope, spec.window_rope) if rope]
        self._lock = threading.Lock()
        self._wake(weights, batch_size, cache_tokens, dtype)
        self._stepper = self._read_weights()

    def _wake(self, weights: DecoderWeights, batch_size: int, cache_tokens: int, dtype: object) -> None:
        checks.sizes(batch_size=batch_size)
        checks.integer("cache_tokens", cache_tokens, 2)
        dtype = checks.dtype_spelt(dtype)
        checks.choice("dtype", dtype, FLOAT_DTYPES)
        spec, page_size, self.weights = self.spec, self._page_size, weights
        self.max_length = min(spec.max_length, cache_tokens)
        self._cache = PagedKVCache(
            len(weights.layers),
            spec.num_kv_heads,
            spec.head_dim,
            "bfloat16" if dtype == "float32" and compute_dtype_of(weights) else dtype,
            num_pages=-(-cache_tokens // page_size),
            page_size=page_size,
            place=weights.embedding.place,
        )
        self._like = to_device_of(weights.embedding, np.zeros(1, "float32")).astype(dtype)
        has_experts = any(layer.moe is not None for layer in weights.layers)
        self._scheduler = Scheduler(self._cache, batch_size, self._chunk_size, has_experts)

    def _sleep(self) -> None:
        """Lets go of the weights, the KV cache and any request, until `_wake`. The rotary tables stay."""
        for name in ("weights", "_cache", "_scheduler", "_stepper"):  # the next request makes a stepper
            vars(self).pop(name, None)

    @property
    def pages_in_use(self) -> int:
        with self._lock:
            self._scheduler.release_unused()
            return self._cache.num_pages - self._cache.free_pages

    def generate(self, requests: Iterable[Request]) -> list[Generation]:
        """The finished answers, in the order of the requests."""
        answers = dict(self.stream(requests))
        return [answers[index] for index in range(len(answers))]

    def stream(self, requests: Iterable[Request]) -> Iterator[tuple[int, Generation]]:
        """Yields (the request's index, its answer so far) for each new token, and for an answer that fails.

        It takes the next request only when the batch has room, so they may be made lazily. If it is closed or
        raises, those of its requests that are unfinished are cancelled.
        """
        unsent: Iterator[tuple[int, Request]] | None = enumerate(requests)
        live: dict[int, Sequence] = {}
        try:
            while unsent or live:
                while unsent and (not live or self._has_room()):
                    if (entry := next(unsent, None)) is None:
                        unsent = None
                    else:
                        live[entry[0]] = seq = self._sequence_for(entry[1])
                        seq.is_streamed = True
                        self._add(seq)
                if live:
                    self.step()
                for index, seq in list(live.items()):
                    has_finished = False
                    while seq.publish():
                        has_finished = bool(seq.generation.finish)
                        yield index, seq.generation
                    if seq.generation.finish:
                        del live[index]
                        if not has_finished:  # it was cancelled
                            yield index, seq.generation
        finally:
            for seq in live.values():
                self.cancel(seq.generation)

    def submit(self, request: Request) -> Generation:
        """Queues a request. Its answer grows as `step` is called."""
        seq = self._sequence_for(request)
        self._add(seq)
        return seq.generation

    def step(self) -> list[Generation]:
        """Runs the model once. Returns the answers that grew, by one token or by several, or failed."""
        with self._lock:
            self._scheduler.release_unused()
            if not len(self._scheduler):
                return []
            guesses = self._speculate == "always" or (self._speculate and self._stepper.is_exact())
            batch = self._scheduler.next_step(bool(guesses))
            try:
                advanced = self._stepper.run(batch) if batch else []
            finally:
                for seq in batch:
                    while not seq.is_streamed and seq.publish():
                        pass
            self._scheduler.release_unused()
        return [seq.generation for seq in advanced]

    def cancel(self, generation: Generation) -> None:
        """Ends an unfinished answer. Its pages are free for the next step."""
        generation.finish = generation.finish or "cancelled"

    def logits(self, request: Request) -> np.ndarray:
        """The logits after each token of the prompt, [tokens, vocabulary], with no penalty."""
        seq = self._sequence_for(dataclasses.replace(request, max_new_tokens=1, repetition_penalty=1.0))
        seq.prompt_logits = []
        self._add(seq)
        try:
            while not seq.generation.finish:
                self.step()
        finally:
            self.cancel(seq.generation)
        return np.stack(seq.prompt_logits)

    def _sequence_for(self, request: Request) -> Sequence:
        if not isinstance(request, Request):
            raise TypeError(f"request is a {type(request).__name__}; expected a Request")
        prompt = checked_prompt(
            request, self.weights.embedding, position_axes(self._rotaries[0]), self.max_length
        )
        seq = Sequence(request, prompt, self.weights.head.out_features, self.max_length)
        seq.drafter = Drafter(prompt.draft.tolist()) if self._speculate else None
        return seq

    def _add(self, seq: Sequence) -> None:
        with self._lock:
            self._scheduler.release_unused()
            if not len(self._scheduler):  # a layer's weight may have been replaced since the last request
                self._stepper = self._read_weights()
            self._scheduler.add(seq)

    def _has_room(self) -> bool:
        with self._lock:
            return self._scheduler.has_room()

    @paddle.no_grad()
    def _read_weights(self) -> Stepper:
        return Stepper(bind(self.spec, self.weights, self._cache), self._cache, self._rotaries, self._like)
