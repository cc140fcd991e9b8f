"""PaddleX's document models: PaddleOCR-VL, PP-DocBee, PP-DocBee2, PP-Chart2Table and Qwen2."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.integrations import tables
from paddle_fusion.integrations.decoder import DecoderAttention
from paddle_fusion.integrations.generation import Generation, Head, Predictor
from paddle_fusion.integrations.layers import MLP, Activation, GatedMLP, LayerNorm, RMSNorm
from paddle_fusion.integrations.overrides import Arguments
from paddle_fusion.integrations.plan import Declined, Plan, Rule
from paddle_fusion.integrations.stack import Decoder, DecoderBlock
from paddle_fusion.integrations.vision import PatchEmbedding, RelativeAttention, Tower, VisionAttention


class _ErnieAttention(DecoderAttention):
    def groups(self, layer: Layer) -> int:
        return 1 if layer.is_gqa else layer.num_heads

    def dropout(self, layer: Layer) -> float:
        return layer.config.attention_probs_dropout_prob

    def needs_stock(self, call: Arguments) -> bool:
        return super().needs_stock(call) or call.get("attn_mask_start_row_indices") is not None


class _Qwen2VLAttention(DecoderAttention):
    def read_tables(self, layer: Layer, source: Any, qkv: Tensor) -> tables.Tables:
        return tables.by_section(layer, layer.rotary_emb(qkv, source))


class _Qwen2Attention(DecoderAttention):
    def plan(self, layer: Layer, plan: Plan) -> str:
        if layer.config.use_flash_attention:
            raise Declined("use_flash_attention makes its model drop the mask; switch that off")
        return super().plan(layer, plan)

    def read_tables(self, layer: Layer, source: Any, qkv: Tensor) -> tables.Tables:
        ids = paddle.arange(qkv.shape[1])[None] if source is None else source
        rows = layer.rotary_emb(qkv, seq_len=int(ids.max()) + 1)
        cos, sin = (paddle.nn.functional.embedding(ids, x[0, :, 0]) for x in rows)
        return cos, sin

    def result(self, call: Arguments, output: Tensor, pair: Any) -> Any:
        return output if pair is None else (output, pair)


class _ImageLayerNorm(LayerNorm):
    @staticmethod
    def forward(layer: Layer, original: Any, /, x: Tensor) -> Tensor:  # type: ignore[override]
        if layer.data_format != "channels_first":
            return LayerNorm.forward(layer, original, x)
        return LayerNorm.forward(layer, original, x.transpose([0, 2, 3, 1])).transpose([0, 3, 1, 2])


def _ocr_notes(model: Layer) -> list[str]:
    return ["As in the stock model, several images in one prompt attend to each other."]


def _cache_notes(model: Layer) -> list[str]:
    if getattr(model.generation_config, "use_cache", False):
        return []
    return [
        f"{type(model).__name__}'s KV cache is off, so every new token reads the whole prompt again; "
        "set generation_config.use_cache = True on that model."
    ]


_QWEN_VL_ATTENTION = _Qwen2VLAttention("position_ids", cache_layout="bhsd")
_QWEN_VISION_ATTENTION = VisionAttention("rotary_pos_emb", tables.from_angles)

_FAMILIES: dict[str, dict[str, Rule]] = {
    "predictor": {"DocVLMLocalPredictor": Predictor()},
    "modeling.paddleocr_vl._paddleocr_vl": {
        "PaddleOCRVLForConditionalGeneration": Generation(notes=_ocr_notes)
    },
    "modeling.paddleocr_vl._projector": {"GELUActivation": Activation()},
    "modeling.paddleocr_vl._siglip": {
        "SiglipVisionEmbeddings": PatchEmbedding("patch_embedding"),
        "SiglipAttention": VisionAttention(),
        "SiglipMLP": MLP("fc1", "activation_fn", "fc2"),
    },
    "modeling.paddleocr_vl._ernie": {
        "Ernie4_5Model": Decoder("_prepare_4d_causal_attention_mask_with_cache_position"),
        "Ernie4_5DecoderLayer": DecoderBlock(),
        "Ernie4_5Attention": _ErnieAttention(tables=tables.by_section),
        "Ernie4_5MLP": GatedMLP(activation=None),
        "RMSNorm": RMSNorm(),
        "LayerNorm": LayerNorm(),
    },
    "modeling.qwen2_vl": {
        "Qwen2VLForConditionalGeneration": Generation(notes=_cache_notes),
        "Qwen2VisionTransformerPretrainedModel": Tower(),
        "PatchEmbed": PatchEmbedding("proj"),
        "VisionAttention": _QWEN_VISION_ATTENTION,
        "VisionMlp": MLP("fc1", "act", "fc2"),
        "Qwen2VLModel": Decoder(),
        "Qwen2VLDecoderLayer": DecoderBlock(in_tuple=True),
        "Qwen2VLAttention": _QWEN_VL_ATTENTION,
        "Qwen2MLP": GatedMLP(),
        "Qwen2RMSNorm": RMSNorm(),
        "Qwen2LMHead": Head(),
    },
    "modeling.qwen2_5_vl": {
        "Qwen2_5_VLForConditionalGeneration": Generation(notes=_cache_notes),
        "Qwen2_5_VisionTransformerPretrainedModel": Tower(),
        "Qwen2_5_VisionPatchEmbed": PatchEmbedding("proj"),
        "Qwen2_5_VLVisionAttention": _QWEN_VISION_ATTENTION,
        "Qwen2_5_VLMLP": GatedMLP(),
        "Qwen2_5_VLModel": Decoder(),
        "Qwen2_5_VLDecoderLayer": DecoderBlock(in_tuple=True),
        "Qwen2_5_VLAttention": _QWEN_VL_ATTENTION,
        "Qwen2MLP": GatedMLP(),
        "Qwen2RMSNorm": RMSNorm(),
        "Qwen2LMHead": Head(),
    },
    "modeling.qwen2": {
        "Qwen2ForCausalLM": Generation("qwen2.norm", _cache_notes),
        "Qwen2Model": Decoder(),
        "Qwen2DecoderLayer": DecoderBlock(),
        "Qwen2Attention": _Qwen2Attention("position_ids"),
        "Qwen2MLP": GatedMLP(merged="gate_up_fused_proj"),
        "Qwen2RMSNorm": RMSNorm(),
        "Qwen2LMHead": Head(),
    },
    "modeling.GOT_ocr_2_0": {
        "PPChart2TableInference": Generation("model.language_model.norm", _cache_notes),
        "GotOcr2VisionAttention": RelativeAttention(),
        "GotOcr2LayerNorm": _ImageLayerNorm(),
        "GotOcr2MLPBlock": MLP("lin1", "act", "lin2"),
        "Qwen2LMHead": Head(),
    },
}

RULES = {
    f"paddlex.inference.models.doc_vlm.{module}.{name}": rule
    for module, rules in _FAMILIES.items()
    for name, rule in rules.items()
}
