"""The rule for `generate` in PaddleX and PaddleFormers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.integrations.overrides import shallow_copy
from paddle_fusion.integrations.plan import Plan, decline_if_parallel
from paddle_fusion.nn.penalty import RepetitionPenalty

_SEARCHES = ("greedy_search", "sample", "beam_search", "group_beam_search")


@dataclass(frozen=True)
class Generation:
    """`notes(model)` lists the model's traps."""

    notes: Callable[[Layer], list[str]]

    def plan(self, model: Layer, plan: Plan) -> str:
        decline_if_parallel(model)
        searches = {name: _search for name in _SEARCHES if hasattr(model, name)}
        plan.replace(model, generate=_generate, get_logits_processor=_get_logits_processor, **searches)
        plan.notes += self.notes(model)
        return "last-position logits and repetition_penalty in generate"


def _generate(model: Layer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """PaddleX's `generate(inputs, ...)` may drop a keyword, and pass on only the entries of `inputs`."""
    inputs = args[0] if args else kwargs.get("inputs")
    if isinstance(inputs, Mapping) and kwargs.get("repetition_penalty") is not None:
        kwargs.pop("inputs", None)
        args = ({**inputs, "repetition_penalty": kwargs["repetition_penalty"]}, *args[1:])
    return original(*args, **kwargs)


def _get_logits_processor(model: Layer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    penalty = kwargs.pop("repetition_penalty", None)
    processors = original(*args, **kwargs)
    if penalty is not None and penalty != 1:
        processors.append(RepetitionPenalty(penalty))
    return processors


def _search(model: Layer, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The library's own loop, on a copy of the model that shares its layers and is this call's alone."""
    call = inspect.signature(original).bind(*args, **kwargs)
    processors, mask = call.arguments["logits_processors"], kwargs.get("attention_mask")
    if processors and mask is not None and mask.ndim == 2:
        call.arguments["logits_processors"] = partial(_process, list(processors._processors.values()), mask)
    if kwargs.get("labels") is None:  # a loss needs every position
        model, head = shallow_copy(model), shallow_copy(model.lm_head)
        model._sub_layers["lm_head"] = head
        head.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, -1:], *inputs[1:]))
    return original.__func__(model, *call.args, **call.kwargs)


def _process(processors: list[Any], mask: Tensor, ids: Tensor, logits: Tensor, **options: Any) -> Tensor:
    """Applies each processor. The penalty does not count the prompt's padding."""
    length = min(mask.shape[1], ids.shape[1])
    prompt = ids[:, :length].masked_fill(mask[:, :length].astype("float32") <= 0, -1)
    history = paddle.concat([prompt, ids[:, length:]], axis=1)
    for processor in processors:
        taken = inspect.signature(processor.__call__).parameters.keys() & options.keys()
        seen = history if isinstance(processor, RepetitionPenalty) else ids
        logits = processor(seen, logits, **{name: options[name] for name in taken})
    return logits
