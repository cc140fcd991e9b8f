"""The repetition penalty of text generation."""

from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.indices import check_ids
from paddle_fusion.core.kernel import no_gradient
from paddle_fusion.core.portable import masked_fill
from paddle_fusion.core.precision import nan_where, narrow, overwrite, widen
from paddle_fusion.core.tensors import (
    INDEX_DTYPES,
    UNKNOWN,
    is_empty,
    untraced,
)
from paddle_fusion.native.loader import kernels
from paddle_fusion.ops.native import NativeOp, Run, is_writable


@untraced
def repetition_penalty(logits: Tensor, input_ids: Tensor, penalty: float) -> Tensor:
    """Penalises each id in a row's history once: a negative logit is multiplied, any other divided.

    `logits` is [B, vocabulary] with `input_ids` [B, length], or both have no batch axis. Negative ids are
    padding; an id past the vocabulary is an error.
    """
    return RepetitionPenalty.run(logits, input_ids, penalty)


@untraced
def repetition_penalty_(logits: Tensor, input_ids: Tensor, penalty: float) -> Tensor:
    """`repetition_penalty` written into `logits`, which it returns. An error leaves them as they were."""
    return RepetitionPenaltyInPlace.run(logits, input_ids, penalty)


class RepetitionPenalty(Operator, name="repetition_penalty"):
    logits: Tensor
    input_ids: Tensor
    penalty: float

    native_constraints = (no_gradient(),)

    def check(self) -> None:
        checks.tensor("logits", self.logits, ranks=(1, 2))
        checks.tensor("input_ids", self.input_ids, INDEX_DTYPES)
        expected = [*self.logits.shape[:-1], UNKNOWN]
        checks.shape("input_ids", self.input_ids, expected, "one history per row of logits")
        checks.number("penalty", self.penalty, 0, exclusive=True)

    def native(self, run: Run) -> Tensor:
        return run(_PENALTY, (self.logits, self.input_ids), (float(self.penalty),))[0]

    def fallback(self) -> Tensor:
        return _penalise(self.logits, self.input_ids, self.penalty)


class RepetitionPenaltyInPlace(RepetitionPenalty, name="repetition_penalty_"):
    native_is_direct = False

    def native(self, run: Run) -> Tensor:
        if not is_writable(self.logits):
            return overwrite(self.logits, super().native(run))
        run(_PENALTY_IN_PLACE, (self.logits, self.input_ids), (float(self.penalty),))
        return self.logits

    def fallback(self) -> Tensor:
        return overwrite(self.logits, _penalise(self.logits.clone(), self.input_ids, self.penalty))


_PENALTY = NativeOp(kernels.repetition_penalty)
_PENALTY_IN_PLACE = NativeOp(kernels.repetition_penalty_inplace)


def _penalise(logits: Tensor, input_ids: Tensor, penalty: float) -> Tensor:
    vocab_size = logits.shape[-1]
    check_ids("input_ids", input_ids, vocab_size, negative_is_padding=True)
    if is_empty(logits) or is_empty(input_ids):
        return logits.clone()
    wide = widen(logits)
    # Two spare columns take the padding and the ids that could not be checked.
    columns = input_ids.astype("int64").clip(-1, vocab_size) + 1
    spare = paddle.zeros_like(wide[..., :1])
    seen = paddle.concat([spare, paddle.zeros_like(wide), spare], axis=-1)
    seen = (
        paddle.put_along_axis(seen, columns, paddle.ones_like(columns, dtype=wide.dtype), -1, broadcast=False)
        > 0
    )
    # Chooses between factors, not results: Paddle Inference would divide in place what is still needed.
    one, negative = paddle.ones_like(wide), wide < 0
    factor = masked_fill(one, seen[..., 1:-1], float(penalty))
    result = wide * paddle.where(negative, factor, one) / paddle.where(negative, one, factor)
    return narrow(nan_where(seen[..., -1:], result), logits)
