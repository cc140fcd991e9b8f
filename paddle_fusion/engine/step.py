"""Runs one forward pass: batches the scheduled tokens into a `DecoderStep`, and samples from its logits.

Indices and sampling stay on the host, so the logits are the only thing that a step copies back from an
accelerator.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core.dispatch import current_scope
from paddle_fusion.core.portable import take
from paddle_fusion.core.precision import widen
from paddle_fusion.core.tensors import moved_to_device_of, on_host
from paddle_fusion.engine.sampler import sample_and_accept
from paddle_fusion.engine.scheduler import Work
from paddle_fusion.engine.sequence import Sequence
from paddle_fusion.native import loader
from paddle_fusion.nn.paged_cache import PagedKVCache, piece_ends
from paddle_fusion.ops.decoder import BoundDecoder, DecoderStep
from paddle_fusion.rotary.embedding import RotaryEmbedding, tables_at

Batch = dict[Sequence, Work]


class Stepper:
    """`like` has the activations' dtype and device. A second of `rotaries` is for layers with a window."""

    def __init__(
        self, decoder: BoundDecoder, cache: PagedKVCache, rotaries: list[RotaryEmbedding], like: Tensor
    ) -> None:
        self._decoder, self._cache, self._rotaries, self._like = decoder, cache, rotaries, like
        self._reads_types = any(len(layer.mixtures) > 1 for layer in decoder.layers)
        self._is_native = decoder.is_native and like.place.is_cpu_place() and not loader.failure()

    def is_exact(self) -> bool:
        """Whether the `cpu` backend takes the step, in which a token's bits do not depend on the others."""
        return self._is_native and current_scope()[0] in (None, "cpu")

    def run(self, batch: Batch) -> list[Sequence]:
        """Returns the sequences that got a token. If the step raises, it can be taken again."""
        counts = {seq: stop - start + len(guesses) for seq, (start, stop, guesses) in batch.items()}
        wanted = _wanted(batch)
        rows = on_host([row for own in wanted.values() for row in own], "int64") if wanted else None
        with self._cache.append(counts, {seq: seq.prompt_length for seq in batch}) as paged:
            tables = [table for rotary in self._rotaries for table in self._tables(rotary, batch)]
            outputs = DecoderStep.run(
                *self._tokens(batch), *[*tables, None, None][:4], *paged, rows, self._decoder
            )
            if rows is None:
                return []
            logits = moved_to_device_of(rows, outputs[0])
            if any(seq.prompt_logits is not None for seq in wanted):
                logits = _keep_prompt_logits(batch, wanted, logits)
            guesses = {seq: batch[seq].guesses for seq in wanted if batch[seq].stop == len(seq)}
            return sample_and_accept(logits, guesses) if guesses else []

    def _tokens(self, batch: Batch) -> tuple[Tensor, Tensor | None, Tensor | None]:
        ids: list[int] = []
        types: list[int] = []
        embeddings: list[Tensor] = []
        for seq, (start, stop, guesses) in batch.items():
            own_ids, own_embeddings = seq.inputs(start, stop, sum(map(len, embeddings)))
            ids += own_ids + guesses
            if self._reads_types:
                types += seq.types(start, stop + len(guesses))
            if own_embeddings is not None:
                embeddings.append(own_embeddings.astype(self._like.dtype))
        return on_host(ids, "int64"), _joined(embeddings), on_host(types, "int64") if types else None

    def _tables(self, rotary: RotaryEmbedding, batch: Batch) -> tuple[Tensor, Tensor]:
        """Where frequencies depend on the length, a token's are those for the length at which it was new."""
        spans = [(seq, start, stop + len(guesses)) for seq, (start, stop, guesses) in batch.items()]
        if not rotary.depends_on_length:
            positions = [axes for seq, start, stop in spans for axes in seq.positions(start, stop)]
            return tables_at(rotary, self._like, np.array(positions).T, 1)
        tables = []
        for seq, start, stop in spans:
            for first, end in pairwise([start, *piece_ends(start, stop, seq.prompt_length)]):
                own = np.array(seq.positions(first, end)).T
                tables.append(tables_at(rotary, self._like, own, max(end, seq.prompt_length)))
        if len(tables) == 1:
            return tables[0]
        return paddle.concat([cos for cos, _ in tables]), paddle.concat([sin for _, sin in tables])


def _joined(embeddings: list[Tensor]) -> Tensor | None:
    """With zeros for the deepstack features that some lack."""
    if not embeddings:
        return None
    depth = max(x.shape[1] for x in embeddings)
    fillers = [[paddle.zeros_like(x[:, :1]) for _ in range(depth - x.shape[1])] for x in embeddings]
    return paddle.concat(
        [paddle.concat([x, *zeros], 1) if zeros else x for x, zeros in zip(embeddings, fillers, strict=True)]
    )


def _wanted(batch: Batch) -> dict[Sequence, range]:
    """The step's tokens that need logits: a sequence's last, and its guesses."""
    wanted, end = {}, 0
    for seq, (start, stop, guesses) in batch.items():
        end += stop - start + len(guesses)
        if seq.prompt_logits is not None:
            wanted[seq] = range(end - (stop - start), end)
        elif stop == len(seq):
            wanted[seq] = range(end - 1 - len(guesses), end)
    return wanted


def _keep_prompt_logits(batch: Batch, wanted: dict[Sequence, range], logits: Tensor) -> Tensor:
    """Hands `Engine.logits` its rows. -> the rows that choose a token"""
    wide = widen(logits)  # they are on the host, where Paddle has few float16 kernels
    values, end = wide.numpy(), 0
    rest: list[int] = []
    for seq, own in wanted.items():
        start, stop, guesses = batch[seq]
        end += len(own)
        if seq.prompt_logits is not None:
            seq.prompt_logits[start:] = values[end - len(own) : end]
        if stop == len(seq):
            rest += range(end - 1 - len(guesses), end)
    return take(wide, on_host(rest, "int64")).astype(logits.dtype) if rest else logits
