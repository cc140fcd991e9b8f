"""Mixture-of-experts operators: routing each token to experts, and summing the experts' outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.dispatch import Operator
from paddle_fusion.core.kernel import no_gradient, require
from paddle_fusion.core.portable import masked_fill, take
from paddle_fusion.core.precision import connected_zeros, narrow, widen
from paddle_fusion.core.tensors import (
    KERNEL_DTYPES,
    dtype_name,
    is_empty,
    needs_gradient,
    to_device_of,
    untraced,
)
from paddle_fusion.native.loader import kernels
from paddle_fusion.ops.linear import Operands, mlp
from paddle_fusion.ops.native import EAGER_ONLY, NativeOp, Options, Run

Expert = tuple[Operands, Operands]  # gate and up; down


class Routing(NamedTuple):
    """Routing in custom_ops/api/moe.h, less its bias."""

    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True
    groups: int = 1
    top_groups: int | None = None
    group_top: int = 2
    scale: float = 1.0

    def check(self, experts: int) -> None:
        checks.choice("scoring", self.scoring, ("softmax", "sigmoid"))
        checks.flag("renormalize", self.renormalize)
        checks.number("scale", self.scale)
        checks.sizes(
            top_k=self.top_k, groups=self.groups, group_top=self.group_top, top_groups=self.kept_groups
        )
        if experts % self.groups:
            raise ValueError(f"groups is {self.groups}; expected a divisor of the {experts} experts")
        if self.kept_groups > self.groups:
            raise ValueError(f"top_groups is {self.top_groups}; expected at most groups, {self.groups}")
        if self.top_k > (eligible := experts // self.groups * self.kept_groups):
            raise ValueError(f"top_k is {self.top_k}; expected at most the {eligible} experts to choose from")

    @property
    def kept_groups(self) -> int:
        return self.groups if self.top_groups is None else self.top_groups

    def native(self) -> Options:
        counts = map(int, (self.top_k, self.groups, self.kept_groups, min(self.group_top, 2**31)))
        return *counts, self.scoring == "sigmoid", bool(self.renormalize), float(self.scale)


@untraced
def moe_route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    renormalize: bool = True,
    groups: int = 1,
    top_groups: int | None = None,
    group_top: int = 2,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """[..., experts] -> the weights and the int64 experts, each [..., top_k], best first.

    Scores are the "softmax" or "sigmoid" of the logits. Those with the largest score + `bias` are chosen, the
    lower expert on a tie. A weight is the score alone, over the chosen ones' sum if `renormalize`, times
    `scale`.

    With `groups`, the experts form that many equal runs, and only the `top_groups` whose best `group_top`
    have the largest sum are chosen from.
    """
    routing = Routing(top_k, checks.lowered(scoring), renormalize, groups, top_groups, group_top, scale)
    return route(logits, bias, routing)


def route(logits: Tensor, bias: Tensor | None, routing: Routing) -> Any:
    bias = bias.detach() if isinstance(bias, Tensor) else bias  # it only shifts a choice
    if not (isinstance(logits, Tensor) and needs_gradient(logits)) or is_empty(logits):
        return MoeRoute.run(logits, bias, routing)
    _, chosen = MoeRoute.run(logits.detach(), bias, routing)
    return narrow(_weights(logits, _scores(logits, routing), chosen, routing), logits), chosen


class MoeRoute(Operator, name="moe_route"):
    logits: Tensor
    bias: Tensor | None
    routing: Routing

    native_constraints = (EAGER_ONLY,)

    def check(self) -> None:
        checks.tensor("logits", self.logits)
        checks.per_channel("bias", self.bias, self.logits.shape[-1])
        self.routing.check(self.logits.shape[-1])

    def native(self, run: Run) -> tuple[Tensor, ...]:
        return tuple(run(_ROUTE, (self.logits, self.bias), self.routing.native(), 2))

    def fallback(self) -> tuple[Tensor, Tensor]:
        logits, routing = self.logits, self.routing
        if is_empty(logits):
            weights = connected_zeros([*logits.shape[:-1], routing.top_k], logits)
            return weights, paddle.zeros_like(weights, "int64")
        scores = _scores(logits, routing)
        keys = widen(logits) if self.bias is None and routing.groups == 1 else scores
        keys = keys.detach() if self.bias is None else keys.detach() + widen(self.bias, logits)
        keys = masked_fill(keys, keys.isnan(), math.inf)  # so that the NaN is chosen, and shows
        if routing.kept_groups < routing.groups:
            grouped = keys.reshape([*[0] * (keys.ndim - 1), routing.groups, keys.shape[-1] // routing.groups])
            sums = grouped.topk(min(routing.group_top, grouped.shape[-1]))[0].sum(-1)
            excluded = _ranked(sums).argsort(-1) >= routing.kept_groups
            keys = paddle.where(excluded.unsqueeze(-1), -math.inf, grouped.clip(min=-3e38)).flatten(-2)
        chosen = _ranked(keys)[..., : routing.top_k].contiguous()
        return narrow(_weights(logits, scores, chosen, routing), logits), chosen


def _scores(logits: Tensor, routing: Routing) -> Tensor:
    x = widen(logits)
    if routing.scoring == "sigmoid":
        return F.sigmoid(x)
    weights = (x - x.max(-1, keepdim=True).detach()).exp()  # Paddle's softmax stops at exp(-64)
    return weights / weights.sum(-1, keepdim=True)


def _ranked(keys: Tensor) -> Tensor:
    return paddle.argsort(-keys, -1, stable=True)


def _weights(logits: Tensor, scores: Tensor, chosen: Tensor, routing: Routing) -> Tensor:
    def picked(x: Tensor) -> Tensor:
        return paddle.index_sample(x.reshape([-1, x.shape[-1]]), chosen.reshape([-1, routing.top_k]))

    weights = picked(scores)
    if routing.renormalize:
        # Scores so small that they may have underflowed are proportional to exp(logit) under either scoring.
        is_tiny = weights.sum(-1, keepdim=True) < (1e-17 if dtype_name(weights) == "float64" else 1e-9)
        x = masked_fill(picked(widen(logits)), ~is_tiny, 0)
        largest = x.detach().max(-1, keepdim=True)
        is_masked = largest == -math.inf  # then every weight is 0
        weights = paddle.where(is_tiny, (x - masked_fill(largest, is_masked, 0)).exp(), weights)
        weights = weights / masked_fill(weights.sum(-1, keepdim=True), is_masked, 1)
    return (weights * routing.scale).reshape([*scores.shape[:-1], routing.top_k])


class Experts:
    """The operands of some experts, whose shapes the caller has checked."""

    def __init__(self, experts: Iterable[Expert], activation: str) -> None:
        self.experts, self.activation = tuple(experts), activation
        tensors = paddle.utils.flatten(self.experts) if paddle.is_grad_enabled() else ()
        self.trained = [x for x in tensors if isinstance(x, Tensor) and not x.stop_gradient]
        (weights, _), _ = self.experts[0]
        self.is_native = not self.trained and dtype_name(weights[0].data) in (*KERNEL_DTYPES, "int8")
        self.signature = self.is_native  # all that dispatch reads of it

    def native(self) -> tuple[Sequence[Operands], ...]:
        return tuple(zip(*self.experts, strict=True))


def mix_experts(
    x: Tensor,
    weights: Tensor,
    chosen: Tensor,
    expert: Callable[[int], Expert],
    activation: str,
    residual: Tensor | None = None,
    trained: int = 0,
) -> Tensor:
    """residual + each token's weighted sum of `expert(index)`, which is asked only for those that are chosen.

    The first `trained` experts take part even so, and get a gradient of zeros.
    """
    indices = chosen.numpy()
    used = sorted({*indices.ravel().tolist(), *range(trained)}) or [0]
    experts = Experts(map(expert, used), activation)
    return MoeExperts.run(x, weights, to_device_of(x, np.searchsorted(used, indices)), residual, experts)


class MoeExperts(Operator, name="moe_experts"):
    x: Tensor
    weights: Tensor  # [..., top_k]
    chosen: Tensor  # a negative one adds nothing
    residual: Tensor | None
    experts: Experts

    native_constraints = (
        EAGER_ONLY,
        no_gradient(),
        require(lambda call: call.experts.is_native, "the experts train, or are float64"),
    )
    native_is_direct = False

    def check(self) -> None:
        if self.residual is not None:
            checks.tensor("residual", self.residual)
            checks.shape("residual", self.residual, self.x.shape, "the shape of x")

    def native(self, run: Run) -> Tensor:
        inputs = self.x, self.weights, self.chosen, self.residual, *self.experts.native()
        return run(_EXPERTS, inputs, (self.experts.activation,))[0]

    def compose(self) -> Tensor:
        x, experts, top_k = self.x, self.experts, self.chosen.shape[-1]
        if is_empty(x):
            return connected_zeros(x.shape, x, self.weights, self.residual, *experts.trained)
        rows, chosen = widen(x).reshape([-1, x.shape[-1]]), self.chosen.numpy().ravel()
        order = np.argsort(chosen, kind="stable")
        skipped, *runs = np.split(order, chosen[order].searchsorted(np.arange(len(experts.experts))))
        results = [paddle.zeros_like(rows[:1]).tile([len(skipped), 1])] if len(skipped) else []
        for choices, expert in zip(runs, experts.experts, strict=True):
            if len(choices):
                results.append(
                    mlp(take(rows, to_device_of(x, choices // top_k)), *expert, None, experts.activation)
                )
        by_token = take(paddle.concat(results), to_device_of(x, order.argsort().reshape(-1, top_k)))
        y = (by_token * widen(self.weights, x).reshape([-1, top_k, 1])).sum(1).reshape(x.shape)
        if experts.trained:
            y = y + connected_zeros([1], y, *experts.trained)
        return narrow(y if self.residual is None else y + widen(self.residual, x), x)


_ROUTE = NativeOp(kernels.moe_route)
_EXPERTS = NativeOp(kernels.moe_experts)
