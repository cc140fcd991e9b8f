"""Samples tokens from a step's logits on the host, and verifies draft tokens.

Each position is penalised and sampled as if the draft tokens before it had been accepted. A draft token is
accepted only if it equals the sampled token, so the output is the same as without speculative decoding.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core.precision import widen
from paddle_fusion.core.tensors import on_host
from paddle_fusion.engine.sequence import Sequence
from paddle_fusion.ops.penalty import repetition_penalty_
from paddle_fusion.ops.sample import Filters, Sample

_HISTORY_STEP = 256  # histories are padded to a multiple, so that dispatch sees few shapes


class _Row(NamedTuple):
    seq: Sequence
    guessed: list[int]  # the guesses before the token that this row chooses


def sample_and_accept(logits: Tensor, guesses: dict[Sequence, list[int]]) -> list[Sequence]:
    """`logits` has 1 + len(guesses) rows for each sequence, and is overwritten. -> those that got a token"""
    rows = [_Row(seq, own[:count]) for seq, own in guesses.items() for count in range(len(own) + 1)]
    for penalty in {seq.penalty for seq in guesses} - {1.0}:
        repetition_penalty_(logits, _histories(rows, penalty), penalty)
    filters = [row.seq.filters for row in rows]
    bans = [seq.ngrams.banned(guessed) for seq, guessed in rows]
    if any(bans) or any(seq.widens_top_p for seq in guesses):
        values = np.array(widen(logits).numpy())
        for own, banned, (seq, _) in zip(values, bans, rows, strict=True):
            own[[x for x in banned if 0 <= x < len(own)]] = (
                np.finfo(own.dtype).min if seq.as_library else -np.inf
            )
        logits, filters = (
            on_host(values),
            [_filters(row.seq, own) for row, own in zip(rows, values, strict=True)],
        )
    draws = [seq.draw(len(guessed)) for seq, guessed in rows]
    chosen = Sample.run(logits, on_host(filters, "float32"), on_host(draws, "float32"))

    advanced = [seq for seq in guesses if not seq.is_over]  # one may have been cancelled during the step
    for seq in advanced:
        seq.answer.steps += 1
    drawn: dict[Sequence, list[int]] = {seq: [] for seq in guesses}
    for (seq, guessed), token, score in zip(
        rows, chosen.tolist(), _scores(rows, chosen, logits), strict=True
    ):
        if drawn[seq] == guessed and not seq.is_over:
            drawn[seq].append(token)
            seq.accept(token, score)
    return advanced


def _histories(rows: list[_Row], penalty: float) -> Tensor:
    """What each row with this penalty has seen. -1 is padding."""
    seen = {
        seq: np.fromiter(seq.seen, "int64") for seq, guessed in rows if seq.penalty == penalty and not guessed
    }
    longest = max(len(seen[seq]) + len(guessed) for seq, guessed in rows if seq in seen)
    histories = np.full((len(rows), (longest // _HISTORY_STEP + 1) * _HISTORY_STEP), -1, "int64")
    for ids, (seq, guessed) in zip(histories, rows, strict=True):
        if seq in seen:
            ids[: len(guessed)] = guessed
            ids[len(guessed) : len(guessed) + len(seen[seq])] = seen[seq]
    return on_host(histories)


def _filters(seq: Sequence, logits: np.ndarray) -> Filters:
    """With `top_p` as a share of what `top_k` keeps."""
    temperature, top_k, top_p, _ = seq.filters
    if not seq.widens_top_p or top_k >= len(logits):
        return seq.filters
    with np.errstate(all="ignore"):  # the kernel reports a NaN
        weights = np.exp((logits - logits.max()) / temperature)
        kept = weights[logits >= np.partition(logits, -top_k)[-top_k]].sum() / weights.sum()
    return seq.filters._replace(top_p=min(1.0, top_p / kept))


def _scores(rows: list[_Row], tokens: Tensor, logits: Tensor) -> list[float]:
    """A greedy token's logit, or a drawn one's log probability."""
    if not any(seq.with_scores for seq, _ in rows):
        return [0.0] * len(rows)
    logits = widen(logits)
    scores = paddle.index_sample(logits, tokens.clip(min=0).unsqueeze(1)).numpy()[:, 0]
    if drawn := [i for i, (seq, _) in enumerate(rows) if seq.with_scores and seq.filters.temperature > 0]:
        values = logits.numpy()
        with np.errstate(all="ignore"):  # the kernel reports a NaN
            for i in drawn:  # row by row, so that the order of a sum does not depend on the batch
                largest = values[i].max()
                scores[i] -= largest + np.log(np.exp(values[i] - largest).sum())
    return scores.tolist()
