"""Patching rules for a PaddleFormers model's forward and its loss criterion.

The library's own criterion still masks, gathers and normalises, but it receives row indices in place of the
logits. Only its innermost cross entropy is replaced, by `linear_cross_entropy` on those rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import paddle
from paddle import Tensor, nn

from paddle_fusion.core.dispatch import current_scope
from paddle_fusion.core.stock_layers import CrossEntropyLoss, Linear
from paddle_fusion.core.tensors import KERNEL_DTYPES, dtype_name
from paddle_fusion.integrations.forms.form import Declined, setting
from paddle_fusion.integrations.generation.path import LIVE
from paddle_fusion.integrations.loss.logits import MAX_ROWS, LazyLogits
from paddle_fusion.integrations.loss.results import handed_out, unread_logits
from paddle_fusion.integrations.overrides import (
    installed,
    is_hooked,
    with_forward,
    with_replaced,
)
from paddle_fusion.integrations.plan import Plan, decline_if_parallel
from paddle_fusion.integrations.verify.guards import Guards, require_paddle_layer
from paddle_fusion.integrations.verify.known import Known, Walk
from paddle_fusion.nn.model_linears import why_not_plain

_PLAIN_CROSS_ENTROPY = {
    "reduction": "none",
    "soft_label": False,
    "axis": -1,
    "use_softmax": True,
    "label_smoothing": 0.0,
}
_STOCK_COPIES = 3  # of the logits in a step: themselves, their softmax and their gradient


class Criterion:
    """The rule for a `CriterionLayer`."""

    def plan(self, criterion: nn.Layer, plan: Plan) -> str:
        forward = FusedCriterion()
        forward.require(criterion)
        plan.replace(criterion, forward=forward)
        return "linear_cross_entropy"


class FusedCriterion:
    def __init__(self) -> None:
        self._known = Known(_walk_criterion)

    def require(self, criterion: nn.Layer) -> None:
        self._known.of(criterion)
        decline_if_parallel(criterion)
        if criterion.loss_foward_fn.__name__ not in ("sft_loss_forward", "dpo_loss_forward"):
            raise Declined(f"its loss is {criterion.loss_type}")
        if criterion.use_fused_head_and_loss_fn or criterion.enable_parallel_cross_entropy:
            raise Declined("it computes the logits itself")
        inner = criterion.loss_func
        is_weighted = inner.weight is not None
        if (
            is_hooked(inner)
            or is_weighted
            or any(getattr(inner, name) != x for name, x in _PLAIN_CROSS_ENTROPY.items())
        ):
            raise Declined("its loss_func is not a plain cross entropy")

    def __call__(
        self,
        criterion: nn.Layer,
        original: Callable[..., object],
        /,
        logits: object,
        *args: object,
        **kwargs: object,
    ) -> object:
        # Only DPO's takes a model's whole result. It reads a tuple of four as something else.
        is_result = criterion.loss_type == "dpo" and not (isinstance(logits, tuple) and len(logits) == 4)
        if (is_result or isinstance(logits, LazyLogits)) and (lazy := unread_logits(logits)):
            with suppress(Declined):
                self.require(criterion)
                return type(criterion).forward(
                    _on_row_numbers(criterion, lazy), lazy.row_numbers(), *args, **kwargs
                )
        return original(logits.read() if isinstance(logits, LazyLogits) else logits, *args, **kwargs)


def _walk_criterion(criterion: nn.Layer, guards: Guards) -> None:
    inner = guards.item(criterion._sub_layers, "loss_func")
    if guards.type_of(inner) is not CrossEntropyLoss:
        raise Declined("its loss_func is not a plain cross entropy")
    require_paddle_layer(guards, CrossEntropyLoss)
    walk = Walk(guards, lambda x: x is inner, ("dpo_config", "kto_config"))
    walk.run(criterion, "forward")


class _ConfigForRows:
    """Under it row numbers pass for logits. The operator already recomputes in backward."""

    vocab_size, recompute_granularity = 1, None

    def __init__(self, config: object) -> None:
        self._config = config

    def __getattr__(self, name: str) -> object:
        return getattr(self._config, name)


def _on_row_numbers(criterion: nn.Layer, lazy: LazyLogits) -> nn.Layer:
    losses = partial(lazy.losses, ignore_index=criterion.loss_func.ignore_index)
    other = with_replaced(criterion, {"loss_func": with_forward(criterion.loss_func, losses)})
    vars(other).update(config=_ConfigForRows(criterion.config), use_subbatch=False)
    return other


def plan_loss(model: nn.Layer, plan: Plan) -> None:
    """After its criterion's rule."""
    criterion = model._sub_layers.get("criterion")
    if any(owner is criterion for owner, _, _ in plan.methods):
        forward = LossForward()
        try:
            forward.require(model)
            plan.replace(model, forward=forward)
        except Declined as reason:
            plan.notes.append(f"Training stores the full logits: {reason}.")


class LossForward:
    """The forward of a whole model."""

    def __init__(self) -> None:
        self._known = Known(_walk_model)

    def require(self, model: nn.Layer) -> None:
        self._known.of(model)
        decline_if_parallel(model.lm_head)
        head = model.lm_head
        is_plain = not why_not_plain(head) if isinstance(head, Linear) else type(head).__name__ == "LMHead"
        if not is_plain or head.bias is not None or is_hooked(head):
            raise Declined("its head has a bias, an adapter or a hook")
        if setting(setting(head, "config"), "use_fused_head_and_loss_fn"):
            raise Declined("use_fused_head_and_loss_fn leaves them to the library")
        if setting(model.config, "final_logit_softcapping") is not None:
            raise Declined("they are soft-capped")

    def __call__(
        self, model: nn.Layer, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        # The `paddle` backend is forced for second-order gradients, which lazy logits lack.
        if not paddle.in_dynamic_mode() or current_scope()[0] == "paddle" or not self._serves(model, kwargs):
            return original(*args, **kwargs)

        def head(*inputs: Tensor, **options: object) -> LazyLogits | Tensor:
            # A hook on the decoder may have changed the head or the criterion since the call began.
            run = partial(_head, model.lm_head) if self._serves(model, kwargs) else model.lm_head
            return run(*inputs, **options)

        other = with_replaced(model, {"lm_head": with_forward(model.lm_head, head)})
        result = type(model).forward(other, *args, **kwargs)
        if (deltas := getattr(other, "rope_deltas", None)) is not getattr(model, "rope_deltas", None):
            model.rope_deltas = deltas  # all that known code stores
        return handed_out(result)

    def _serves(self, model: nn.Layer, kwargs: dict[str, object]) -> bool:
        criterion = model._sub_layers.get("criterion")
        if criterion is None or not installed(criterion, "forward", FusedCriterion) or is_hooked(criterion):
            return False
        if model.training and not paddle.is_grad_enabled():  # as in a PyLayer, which must see real tensors
            return False
        # DPO's trainer calls a criterion later, on the reference's result too.
        if setting(model.config, "dpo_config") is not None:
            if kwargs.get("use_cache") or kwargs.get("past_key_values") is not None:
                return False
        elif not model.training or kwargs.get("labels") is None:
            return False
        with suppress(Declined):
            self.require(model)
            return True
        return False


def _walk_model(model: nn.Layer, guards: Guards) -> None:
    head = model._sub_layers.get("lm_head")
    Walk(guards, lambda x: x is not head or isinstance(x, Linear), LIVE).run(model, "forward")


def _head(head: nn.Layer, hidden: Tensor, *args: object, **kwargs: object) -> LazyLogits | Tensor:
    weight = head.weight
    is_plain = isinstance(weight, Tensor) and weight.dtype == hidden.dtype
    is_plain = is_plain and weight.is_dense() and hidden.is_dense()
    # With few tokens the logits are smaller than the copy of the weight that would stand for them.
    pays = hidden.shape[-1] / _STOCK_COPIES < math.prod(hidden.shape[:-1]) <= MAX_ROWS
    if is_plain and pays and hidden.place.is_cpu_place() and dtype_name(hidden) in KERNEL_DTYPES:
        return LazyLogits(hidden, weight, transposed=not isinstance(head, Linear))
    return head(hidden, *args, **kwargs)
