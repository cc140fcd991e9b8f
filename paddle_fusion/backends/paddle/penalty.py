from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_fusion.core.indices import check_ids
from paddle_fusion.core.precision import nan_where, narrow, overwrite, widen
from paddle_fusion.core.tensors import is_empty


def repetition_penalty(logits: Tensor, input_ids: Tensor, penalty: float) -> Tensor:
    vocabulary = logits.shape[-1]
    check_ids("input_ids", input_ids, vocabulary, negative_is_padding=True)
    if is_empty(logits) or is_empty(input_ids):
        return logits.clone()
    wide = widen(logits)
    # Two spare columns take the padding and the ids that could not be checked.
    columns = input_ids.astype("int64").clip(-1, vocabulary) + 1
    spare = paddle.zeros_like(wide[..., :1])
    seen = paddle.concat([spare, paddle.zeros_like(wide), spare], axis=-1)
    seen = (
        paddle.put_along_axis(seen, columns, paddle.ones_like(columns, dtype=wide.dtype), -1, broadcast=False)
        > 0
    )
    # Chooses between factors, not results: Paddle Inference would divide in place what is still needed.
    one, negative = paddle.ones_like(wide), wide < 0
    factor = one.masked_fill(seen[..., 1:-1], float(penalty))
    result = wide * paddle.where(negative, factor, one) / paddle.where(negative, one, factor)
    return narrow(nan_where(seen[..., -1:], result), logits)


def repetition_penalty_(logits: Tensor, input_ids: Tensor, penalty: float) -> Tensor:
    return overwrite(logits, repetition_penalty(logits.clone(), input_ids, penalty))
