"""The repetition penalty of text generation."""

from __future__ import annotations

from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.tensors import INDEX_DTYPES, UNKNOWN


def repetition_penalty(logits: Tensor, input_ids: Tensor, penalty: float) -> Tensor:
    """Penalises each id in a row's history once: a negative logit is multiplied, any other divided.

    `logits` is [B, vocabulary] with `input_ids` [B, length], or both have no batch axis. Negative ids are
    padding; an id past the vocabulary is an error.
    """
    return _REPETITION_PENALTY.run(logits, input_ids, penalty)


def repetition_penalty_(logits: Tensor, input_ids: Tensor, penalty: float) -> Tensor:
    """`repetition_penalty` written into `logits`, which it returns. An error leaves them as they were."""
    return _REPETITION_PENALTY_.run(logits, input_ids, penalty)


def _check_repetition_penalty(logits: Tensor, input_ids: Tensor, penalty: float) -> None:
    checks.tensor("logits", logits, ranks=(1, 2))
    checks.tensor("input_ids", input_ids, INDEX_DTYPES)
    checks.shape("input_ids", input_ids, [*logits.shape[:-1], UNKNOWN], "one history per row of logits")
    checks.number("penalty", penalty, 0, exclusive=True)


def _check_repetition_penalty_(logits: Tensor, input_ids: Tensor, penalty: float) -> None:
    _check_repetition_penalty(logits, input_ids, penalty)


_REPETITION_PENALTY = Operator(_check_repetition_penalty)
_REPETITION_PENALTY_ = Operator(_check_repetition_penalty_)
