"""What is particular to PaddleX: its pipelines and predictors, its LM heads, and PP-Chart2Table's tower."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

from paddle.base import core
from paddle.nn import Layer

from paddle_fusion.core.dispatch import current_scope, in_scope
from paddle_fusion.core.threads import get_num_threads
from paddle_fusion.integrations.generation import Generation
from paddle_fusion.integrations.linears import Head
from paddle_fusion.integrations.overrides import shallow_copy
from paddle_fusion.integrations.plan import Plan, Rule
from paddle_fusion.integrations.recognition import AnyAttention, AnyOf
from paddle_fusion.integrations.vision import ChannelNorm, RelativeAttention

ATTENTION = AnyAttention()
_CALLER = "paddle_fusion_caller"  # the option in which a pipeline's caller reaches its predictor


class _Pipeline:
    """It runs its predictor in a worker thread, after a layout model that resets Paddle's thread count."""

    def plan(self, pipeline: Any, plan: Plan) -> str:
        plan.replace(pipeline, predict=self.predict)
        return "the backend and thread count reach the model"

    @staticmethod
    def predict(pipeline: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        options = {
            _CALLER: (current_scope(), get_num_threads()),
            **(kwargs.pop("vlm_extra_args", None) or {}),
        }
        yield from original(*args, **kwargs, vlm_extra_args=options)


class _Predictor:
    """Its `process` would warn about a repetition penalty and ignore it."""

    def plan(self, predictor: Any, plan: Plan) -> str:
        plan.replace(predictor, process=self.process)
        return "repetition_penalty reaches the model"

    @staticmethod
    def process(predictor: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        scope, threads = kwargs.pop(_CALLER, None) or (current_scope(), get_num_threads())
        core.set_num_threads(threads)
        if (penalty := kwargs.pop("repetition_penalty", None)) is not None:
            predictor = shallow_copy(predictor)
            predictor.infer = SimpleNamespace(
                generate=partial(predictor.infer.generate, repetition_penalty=penalty)
            )
        with in_scope(scope):
            return original.__func__(predictor, *args, **kwargs)


def _notes(model: Layer) -> list[str]:
    if "PaddleOCRVL" in type(model).__name__:
        return ["As in the stock model, several images in one prompt attend to each other."]
    if getattr(model.generation_config, "use_cache", False):
        return []
    return [
        f"{type(model).__name__}'s KV cache is off, so every new token reads the whole prompt again; "
        "set generation_config.use_cache = True on that model."
    ]


_RULES: dict[str, Rule] = {
    "_BasePaddleOCRVLPipeline": _Pipeline(),
    "_PaddleOCRVLPipeline": _Pipeline(),
    "DocVLMLocalPredictor": _Predictor(),
    "Qwen2LMHead": Head(),
    "GotOcr2VisionAttention": AnyOf([RelativeAttention()]),
}


def rule_for(x: Any, class_name: str) -> Rule | None:
    if class_name == "GenerationMixin" and "lm_head" in x._sub_layers:
        return Generation(_notes)
    if class_name == "GotOcr2LayerNorm" and x.data_format == "channels_first":
        return AnyOf([ChannelNorm("weight", x._epsilon, True)])
    return _RULES.get(class_name)
