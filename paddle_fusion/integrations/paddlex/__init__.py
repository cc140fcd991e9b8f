"""PaddleX support: its pipelines, predictors, LM heads and vision towers."""

from __future__ import annotations

from paddle.nn import Layer

from paddle_fusion.integrations.forms.linears import Head
from paddle_fusion.integrations.forms.norms import norm_forms
from paddle_fusion.integrations.forms.vision import ChannelNorm, RelativeAttention
from paddle_fusion.integrations.generation.rule import Generate
from paddle_fusion.integrations.paddlex.crops import PackedPrompts
from paddle_fusion.integrations.paddlex.predictor import Pipeline, Predictor
from paddle_fusion.integrations.paddlex.tower_ends import PositionTable, Projector
from paddle_fusion.integrations.plan import Rule
from paddle_fusion.integrations.recognition import AnyAttention, AnyOf

ATTENTION = AnyAttention()


def _traps(model: Layer) -> list[str]:
    if "PaddleOCRVL" in type(model).__name__ or getattr(model.generation_config, "use_cache", False):
        return []
    return [
        f"{type(model).__name__}'s KV cache is off, so every new token repeats the whole prefill; "
        "set generation_config.use_cache = True on that model."
    ]


_RULES: dict[str, Rule] = {
    "_BasePaddleOCRVLPipeline": Pipeline(),
    "_PaddleOCRVLPipeline": Pipeline(),
    "DocVLMLocalPredictor": Predictor(),
    "SiglipVisionEmbeddings": PositionTable(),
    "Projector": Projector(),
    "Qwen2LMHead": Head(),
    "GotOcr2VisionAttention": AnyOf([RelativeAttention()]),
}


def rule_for(x: Layer, class_name: str) -> Rule | None:
    """`x` may also be a pipeline or a predictor."""
    if class_name == "GenerationMixin" and "lm_head" in x._sub_layers:
        return Generate(_traps)
    if class_name == "PaddleOCRVLForConditionalGeneration":
        return Generate(_traps, PackedPrompts(x))
    if class_name == "GotOcr2LayerNorm" and x.data_format == "channels_first" and norm_forms(x):
        return AnyOf([ChannelNorm("weight", x._epsilon, True, has_bias=True)])
    return _RULES.get(class_name)
