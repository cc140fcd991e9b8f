"""A language model's head and its loss, without the logits."""

from __future__ import annotations

from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.dispatch import Operator, untraced
from paddle_fusion.core.tensors import INDEX_DTYPES, UNKNOWN


@untraced
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """cross_entropy(hidden @ weight, labels), in chunks: neither pass holds all the logits.

    `hidden` is [..., width], `weight` [width, vocabulary] and `labels` [...]. `reduction` is "mean", "sum"
    or "none". A label equal to `ignore_index` has loss 0 and is left out of the mean, which is 0 if all are.
    """
    return _LINEAR_CROSS_ENTROPY.run(hidden, weight, labels, ignore_index, checks.lowered(reduction))


def _check_linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, reduction: str
) -> None:
    checks.tensor("hidden", hidden, ranks=range(2, 7))
    checks.tensor("weight", weight, ranks=(2,))
    checks.shape("weight", weight, [hidden.shape[-1], UNKNOWN], "[hidden's width, vocabulary]")
    if 0 in weight.shape:
        raise ValueError(f"weight has shape {list(weight.shape)}; expected no empty axis")
    checks.tensor("labels", labels, INDEX_DTYPES)
    checks.shape("labels", labels, hidden.shape[:-1], "one label per row of hidden")
    checks.integer("ignore_index", ignore_index, -(2**31))
    if ignore_index >= 2**31:
        raise ValueError(f"ignore_index is {ignore_index}; expected one that fits int32")
    checks.choice("reduction", reduction, ("mean", "sum", "none"))


_LINEAR_CROSS_ENTROPY = Operator(_check_linear_cross_entropy)
