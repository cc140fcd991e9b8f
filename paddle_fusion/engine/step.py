"""Packs some rows' next tokens into one `DecoderStep`, and hands each row its result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core.precision import widen
from paddle_fusion.core.tensors import on_host
from paddle_fusion.engine.row import Row
from paddle_fusion.nn.paged_cache import PagedKVCache
from paddle_fusion.ops.decoder import Decoder, DecoderStep
from paddle_fusion.ops.sample import Sample
from paddle_fusion.rotary.embedding import RotaryEmbedding, tables_at

_HISTORY_STEP = 256  # histories are padded to a multiple, so that dispatch sees few shapes

Span = tuple[Row, int, int]  # the row's tokens from one number up to another


class Stepper:
    """`like` has the activations' dtype and device. A second of `rotaries` is for layers with a window."""

    def __init__(
        self, decoder: Decoder, cache: PagedKVCache, rotaries: Sequence[RotaryEmbedding], like: Tensor
    ) -> None:
        self._decoder, self._cache, self._rotaries, self._like = decoder, cache, rotaries, like
        self._reads_types = any(len(layer.mixtures) > 1 for layer in decoder.layers)

    def run(self, counts: dict[Row, int]) -> list[Row]:
        """Returns the rows that got a token. If the step raises, it can be taken again."""
        cache = self._cache
        spans = [(row, cache.length(row), cache.length(row) + count) for row, count in counts.items()]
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
            rows = list(sampled.values())
            if any(row.ngrams.banned() for row in rows):
                logits = _without_banned(rows, logits)
                tokens = Sample.run(logits, *sampling[1:3])
            chosen = zip(tokens.tolist(), _scores(rows, tokens, logits), strict=True)
            last = dict(zip(rows, chosen, strict=True))
            answered = [row for row, _, stop in spans if stop == len(row)]
            for row in answered:
                row.accept(*last[row])
        return answered

    def _tokens(self, spans: list[Span]) -> tuple[Tensor, Tensor | None, Tensor | None]:
        ids: list[int] = []
        embeddings: list[Tensor] = []
        for row, start, stop in spans:
            own_ids, own_embeddings = row.inputs(start, stop, sum(map(len, embeddings)))
            ids += own_ids
            if own_embeddings is not None:
                embeddings.append(own_embeddings.astype(self._like.dtype))
        types = [kind for row, *span in spans for kind in row.types(*span)] if self._reads_types else None
        return _on_host(ids), _joined(embeddings), types and _on_host(types)

    def _tables(self, rotary: RotaryEmbedding, spans: list[Span]) -> tuple[Tensor, Tensor]:
        """Where frequencies depend on the length, each row's are those for its own."""
        groups = [[span] for span in spans] if rotary.depends_on_length else [spans]
        tables = []
        for group in groups:
            positions = np.array([axes for row, start, stop in group for axes in row.positions(start, stop)])
            tables.append(tables_at(rotary, self._like, positions.T, len(group[0][0])))
        if len(tables) == 1:
            return tables[0]
        return paddle.concat([cos for cos, _ in tables]), paddle.concat([sin for _, sin in tables])

    def _sampling(self, sampled: dict[int, Row]) -> tuple[Any, ...]:
        """The step's fields from `sampled` to `penalties`."""
        if not sampled:
            return None, None, None, (), ()
        rows = list(sampled.values())
        penalties = tuple({row.penalty for row in rows} - {1.0})
        return (
            _on_host(list(sampled)),
            _on_host([row.filters for row in rows], "float32"),
            _on_host([row.draw() for row in rows], "float32"),
            tuple([self._history(rows, penalty) for penalty in penalties]),
            penalties,
        )

    def _history(self, rows: list[Row], penalty: float) -> Tensor:
        longest = max(len(row.seen) for row in rows if row.penalty == penalty)
        history = np.full((len(rows), (longest // _HISTORY_STEP + 1) * _HISTORY_STEP), -1)
        for ids, row in zip(history, rows, strict=True):
            if row.penalty == penalty:
                ids[: len(row.seen)] = list(row.seen)
        return _on_host(history)


def _on_host(values: Any, dtype: str = "int64") -> Tensor:
    """Indices and sampling stay on the host, so a step reads from an accelerator once: its logits."""
    return on_host(np.asarray(values, dtype))


def _without_banned(rows: list[Row], logits: Tensor) -> Tensor:
    values = np.array(widen(logits).numpy())
    for own, row in zip(values, rows, strict=True):
        own[[token for token in row.ngrams.banned() if 0 <= token < len(own)]] = -np.inf
    return on_host(values)


def _joined(embeddings: list[Tensor]) -> Tensor | None:
    """With zeros for the planes that some lack."""
    if not embeddings:
        return None
    planes = max(x.shape[1] for x in embeddings)
    fillers = [[paddle.zeros_like(x[:, :1]) for _ in range(planes - x.shape[1])] for x in embeddings]
    return paddle.concat(
        [paddle.concat([x, *zeros], 1) if zeros else x for x, zeros in zip(embeddings, fillers, strict=True)]
    )


def _scores(rows: list[Row], tokens: Tensor, logits: Tensor) -> list[float]:
    if not any(row.with_scores for row in rows):
        return [0.0] * len(rows)
    logits, drawn = widen(logits), [row.filters.temperature > 0 for row in rows]
    scores = paddle.index_sample(logits, tokens.clip(min=0).unsqueeze(1)).numpy()[:, 0]
    if any(drawn):
        scores -= np.where(drawn, paddle.logsumexp(logits, axis=1).numpy(), 0)
    return scores.tolist()


def _sampled(spans: list[Span]) -> dict[int, Row]:
    """The step's tokens that need logits, and whose they are."""
    sampled, end = {}, 0
    for row, start, stop in spans:
        end += stop - start
        if row.prompt_logits is not None:
            sampled.update(dict.fromkeys(range(end - (stop - start), end), row))
        elif stop == len(row):
            sampled[end - 1] = row
    return sampled


def _keep_prompt_logits(sampled: dict[int, Row], logits: Tensor) -> None:
    if any(row.prompt_logits is not None for row in sampled.values()):
        # All at once: `numpy` of one row would copy, and keep, the whole tensor.
        for row, values in zip(sampled.values(), widen(logits).numpy(), strict=True):
            if row.prompt_logits is not None:
                row.prompt_logits.append(values)
