"""Packs some sequences' next tokens into one `DecoderStep`, and hands each its result.

Indices and sampling stay on the host, so a step reads from an accelerator once: its logits.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core.precision import widen
from paddle_fusion.core.tensors import on_host
from paddle_fusion.engine.sequence import Sequence
from paddle_fusion.nn.paged_cache import PagedKVCache
from paddle_fusion.ops.decoder import BoundDecoder, DecoderStep
from paddle_fusion.ops.sample import Filters, Sample
from paddle_fusion.rotary.embedding import RotaryEmbedding, tables_at

_HISTORY_STEP = 256  # histories are padded to a multiple, so that dispatch sees few shapes

Span = tuple[Sequence, int, int]  # the sequence's tokens from one number up to another


class Stepper:
    """`like` has the activations' dtype and device. A second of `rotaries` is for layers with a window."""

    def __init__(
        self, decoder: BoundDecoder, cache: PagedKVCache, rotaries: list[RotaryEmbedding], like: Tensor
    ) -> None:
        self._decoder, self._cache, self._rotaries, self._like = decoder, cache, rotaries, like
        self._reads_types = any(len(layer.mixtures) > 1 for layer in decoder.layers)

    def run(self, counts: dict[Sequence, int]) -> list[Sequence]:
        """Returns the sequences that got a token. If the step raises, it can be taken again."""
        cache = self._cache
        spans = [(seq, cache.length(seq), cache.length(seq) + count) for seq, count in counts.items()]
        sampled = _sampled(spans)
        with cache.append(counts) as batch:
            sampling = self._sampling(sampled)
            tables = [table for rotary in self._rotaries for table in self._tables(rotary, spans)]
            outputs = DecoderStep.run(
                *self._tokens(spans), *[*tables, None, None][:4], *batch, *sampling, self._decoder
            )
            if not sampled:
                return []
            tokens, logits = outputs
            _keep_prompt_logits(sampled, logits)
            seqs = list(sampled.values())
            if any(seq.ngrams.banned() or seq.widens_top_p for seq in seqs):
                values = _without_banned(seqs, logits)
                filters = on_host([*map(_filters, seqs, values)], "float32")
                logits = on_host(values)
                tokens = Sample.run(logits, filters, sampling[2])
            chosen = zip(tokens.tolist(), _scores(seqs, tokens, logits), strict=True)
            last = dict(zip(seqs, chosen, strict=True))
            advanced = [seq for seq, _, stop in spans if stop == len(seq)]
            for seq in advanced:
                seq.accept(*last[seq])
        return advanced

    def _tokens(self, spans: list[Span]) -> tuple[Tensor, Tensor | None, Tensor | None]:
        ids: list[int] = []
        embeddings: list[Tensor] = []
        for seq, start, stop in spans:
            own_ids, own_embeddings = seq.inputs(start, stop, sum(map(len, embeddings)))
            ids += own_ids
            if own_embeddings is not None:
                embeddings.append(own_embeddings.astype(self._like.dtype))
        types = [kind for seq, *span in spans for kind in seq.types(*span)] if self._reads_types else None
        return on_host(ids, "int64"), _joined(embeddings), types and on_host(types, "int64")

    def _tables(self, rotary: RotaryEmbedding, spans: list[Span]) -> tuple[Tensor, Tensor]:
        """Where frequencies depend on the length, each sequence's are those for its own."""
        groups = [[span] for span in spans] if rotary.depends_on_length else [spans]
        tables = []
        for group in groups:
            positions = np.array([axes for seq, start, stop in group for axes in seq.positions(start, stop)])
            tables.append(tables_at(rotary, self._like, positions.T, len(group[0][0])))
        if len(tables) == 1:
            return tables[0]
        return paddle.concat([cos for cos, _ in tables]), paddle.concat([sin for _, sin in tables])

    def _sampling(self, sampled: dict[int, Sequence]) -> tuple[Any, ...]:
        """The step's fields from `sampled` to `penalties`."""
        if not sampled:
            return None, None, None, (), ()
        seqs = list(sampled.values())
        penalties = tuple({seq.penalty for seq in seqs} - {1.0})
        return (
            on_host(list(sampled), "int64"),
            on_host([seq.filters for seq in seqs], "float32"),
            on_host([seq.draw() for seq in seqs], "float32"),
            tuple([self._history(seqs, penalty) for penalty in penalties]),
            penalties,
        )

    def _history(self, seqs: list[Sequence], penalty: float) -> Tensor:
        longest = max(len(seq.seen) for seq in seqs if seq.penalty == penalty)
        history = np.full((len(seqs), (longest // _HISTORY_STEP + 1) * _HISTORY_STEP), -1)
        for ids, seq in zip(history, seqs, strict=True):
            if seq.penalty == penalty:
                ids[: len(seq.seen)] = list(seq.seen)
        return on_host(history, "int64")


def _without_banned(seqs: list[Sequence], logits: Tensor) -> np.ndarray:
    values = np.array(widen(logits).numpy())
    for own, seq in zip(values, seqs, strict=True):
        banned = [token for token in seq.ngrams.banned() if 0 <= token < len(own)]
        own[banned] = np.finfo(own.dtype).min if seq.as_library else -np.inf
    return values


def _filters(seq: Sequence, logits: np.ndarray) -> Filters:
    """With `top_p` as a share of what `top_k` keeps."""
    temperature, top_k, top_p, _ = seq.filters
    if not seq.widens_top_p or top_k >= len(logits):
        return seq.filters
    with np.errstate(all="ignore"):  # the kernel reports a NaN
        weights = np.exp((logits - logits.max()) / temperature)
        kept = weights[logits >= np.partition(logits, -top_k)[-top_k]].sum() / weights.sum()
    return seq.filters._replace(top_p=min(1.0, top_p / kept))


def _joined(embeddings: list[Tensor]) -> Tensor | None:
    """With zeros for the deepstack features that some lack."""
    if not embeddings:
        return None
    depth = max(x.shape[1] for x in embeddings)
    fillers = [[paddle.zeros_like(x[:, :1]) for _ in range(depth - x.shape[1])] for x in embeddings]
    return paddle.concat(
        [paddle.concat([x, *zeros], 1) if zeros else x for x, zeros in zip(embeddings, fillers, strict=True)]
    )


def _scores(seqs: list[Sequence], tokens: Tensor, logits: Tensor) -> list[float]:
    if not any(seq.with_scores for seq in seqs):
        return [0.0] * len(seqs)
    logits, drawn = widen(logits), [seq.filters.temperature > 0 for seq in seqs]
    scores = paddle.index_sample(logits, tokens.clip(min=0).unsqueeze(1)).numpy()[:, 0]
    if any(drawn):
        scores -= np.where(drawn, paddle.logsumexp(logits, axis=1).numpy(), 0)
    return scores.tolist()


def _sampled(spans: list[Span]) -> dict[int, Sequence]:
    """The step's tokens that need logits, and whose they are."""
    sampled, end = {}, 0
    for seq, start, stop in spans:
        end += stop - start
        if seq.prompt_logits is not None:
            sampled.update(dict.fromkeys(range(end - (stop - start), end), seq))
        elif stop == len(seq):
            sampled[end - 1] = seq
    return sampled


def _keep_prompt_logits(sampled: dict[int, Sequence], logits: Tensor) -> None:
    if any(seq.prompt_logits is not None for seq in sampled.values()):
        # All at once: `numpy` of one row would copy, and keep, the whole tensor.
        for seq, values in zip(sampled.values(), widen(logits).numpy(), strict=True):
            if seq.prompt_logits is not None:
                seq.prompt_logits.append(values)
