"""On an accelerator, Paddle's ops move their operands and cast them for AMP. Our operators do neither."""

from __future__ import annotations

from collections.abc import Iterable

import paddle
from paddle import Tensor
from paddle.base import core

from paddle_fusion.core.amp import is_amp_on
from paddle_fusion.core.tensors import dtype_name, untraced
from paddle_fusion.nn.frozen import FrozenWeight

# PaddleFormers' trainer always puts these on the black list. The operators, too, sum in float32.
_SUMS = {"reduce_sum", "c_softmax_with_cross_entropy"}


@untraced
def paddle_would_convert(
    x: Tensor, weights: Iterable[Tensor | FrozenWeight | None], arguments: Iterable[object] = ()
) -> bool:
    """Whether a layer with these weights may move or cast a tensor, given `x` and other `arguments`."""
    held = [weight for weight in weights if weight is not None]
    if isinstance(x, Tensor):  # a static graph has no places
        given = [y for y in arguments if isinstance(y, Tensor)]
        if not all(y.place._equals(x.place) for y in (*held, *given)):
            return True
    if not is_amp_on():
        return False
    amp = core._get_amp_attrs()
    if amp._amp_level != core.AmpLevel.O2 or any(dtype_name(y) != amp._amp_dtype for y in (x, *held)):
        return True
    _, in_float32 = core._get_amp_op_list()
    return not in_float32 <= _SUMS | paddle.amp.black_list()[amp._amp_dtype]["O2"]
