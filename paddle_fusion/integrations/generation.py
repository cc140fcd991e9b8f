"""Rules for `generate`, and for LM heads that are no Linear."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.tensors import needs_gradient
from paddle_fusion.integrations.decoder import decline_if_parallel
from paddle_fusion.integrations.overrides import override_of
from paddle_fusion.integrations.plan import Declined, Plan
from paddle_fusion.integrations.scope import FINAL_NORM, GENERATION, setting
from paddle_fusion.nn.packed import PackedParameter
from paddle_fusion.nn.penalty import RepetitionPenalty
from paddle_fusion.ops.linear import linear
from paddle_fusion.ops.weight import row_major

# Carries a repetition penalty past the methods that would drop it.
_penalty: ContextVar[float | None] = ContextVar("penalty", default=None)


def _taking_penalty(owner: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    penalty = kwargs.pop("repetition_penalty", None)
    with setting(_penalty, _penalty.get() if penalty is None else penalty):
        return original(*args, **kwargs)


class Predictor:
    """For a predictor whose `process` would warn about a repetition penalty and ignore it."""

    wraps = True

    def plan(self, predictor: Any, plan: Plan) -> str:
        plan.replace(predictor, process=_taking_penalty)
        return "repetition_penalty reaches the model"


@dataclass(frozen=True)
class Generation:
    """For a model with `generate`. `final_norm` is the path of the norm before its LM head.

    `notes(model)` lists the model's traps.
    """

    final_norm: str = "model.norm"
    notes: Callable[[Layer], list[str]] | None = None
    wraps = True

    def plan(self, model: Layer, plan: Plan) -> str:
        decline_if_parallel(model)
        plan.replace(model, generate=self.generate, get_logits_processor=self.get_logits_processor)
        plan.notes += self.notes(model) if self.notes else []
        return "last-position logits and repetition_penalty in generate"

    def generate(self, model: Layer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A loss needs every position.
        with_loss = any(x.get("labels") is not None for x in (kwargs, *args) if hasattr(x, "keys"))
        norm = None if with_loss else reduce(getattr, self.final_norm.split("."), model)
        with GENERATION.scope(), setting(FINAL_NORM, norm):
            return _taking_penalty(model, original, *args, **kwargs)

    @staticmethod
    def get_logits_processor(model: Layer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        configured, asked = kwargs.pop("repetition_penalty", None), _penalty.get()
        penalty = configured if asked is None else asked
        processors = original(*args, **kwargs)
        if penalty is not None and penalty != 1:
            processors.append(RepetitionPenalty(penalty))
        return processors


class _NarrowCopy:
    """A packed copy of a weight that has to stay, since an embedding may share it.

    Paddle does not record a `set_value` or an optimiser's step, so the copy is also remade whenever the
    weight's first row or first column has changed.
    """

    def __init__(
        self, weight: Tensor, transposed: bool, weight_dtype: str, compute_dtype: str | None
    ) -> None:
        self.transposed, self.weight_dtype, self.compute_dtype = transposed, weight_dtype, compute_dtype
        self._remake(weight)

    def _remake(self, weight: Tensor) -> None:
        wide = weight.detach()
        self._packed = PackedParameter(
            wide.t() if self.transposed else wide, self.weight_dtype, self.compute_dtype
        )
        self._sample = self._sampled(weight)

    @staticmethod
    def _sampled(weight: Tensor) -> tuple[Any, ...]:
        edges = (x.contiguous().numpy().tobytes() for x in (weight.detach()[0], weight.detach()[:, 0]))
        return weight.inplace_version, str(weight.place), *edges

    def of(self, weight: Tensor) -> PackedParameter:
        return GENERATION.once(self, weight, lambda: self._refreshed(weight))

    def _refreshed(self, weight: Tensor) -> PackedParameter:
        if self._sampled(weight) != self._sample:
            self._remake(weight)
        return self._packed


@dataclass(frozen=True)
class Head:
    """For x @ weight + bias, with the weight as [vocabulary, hidden] if the layer's `transpose_y` says so.

    `transposed` is for a layer without that attribute.
    """

    transposed: bool = False

    def plan(self, layer: Layer, plan: Plan) -> str:
        decline_if_parallel(layer)
        transposed = getattr(layer, "transpose_y", self.transposed)
        earlier = override_of(layer)
        copy = earlier.function.args[0] if earlier else None  # type: ignore[attr-defined]
        kept = copy and (copy.weight_dtype, copy.compute_dtype)
        if plan.weight_dtype and (plan.weight_dtype, plan.compute_dtype) != kept:
            copy = _NarrowCopy(layer.weight, transposed, plan.weight_dtype, plan.compute_dtype)
        if transposed and copy is None:
            raise Declined(
                "Paddle's matmul reads a [vocabulary, hidden] weight in place; ours needs a weight_dtype"
            )
        plan.replace(layer, forward=partial(self.forward, copy, transposed))
        return f"fused linear, on a {copy.weight_dtype} copy of the weight" if copy else "fused linear"

    @staticmethod
    def forward(
        copy: _NarrowCopy | None,
        transposed: bool,
        layer: Layer,
        original: Any,
        /,
        hidden_states: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        weight, bias = layer.weight, layer._parameters.get("bias")
        narrow = copy is not None and not needs_gradient(weight)
        defers_to_loss = getattr(getattr(layer, "config", None), "use_fused_head_and_loss_fn", False)
        if defers_to_loss or (transposed and not narrow):
            return original(hidden_states, *args, **kwargs)
        if copy is not None and narrow:
            operands = copy.of(weight).operands(bias, False)
        else:
            operands = (row_major(weight),), (bias,)
        return linear(hidden_states, operands)
