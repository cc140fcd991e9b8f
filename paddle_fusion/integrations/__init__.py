"""Model patching. Exports the rules that describe unrecognised layers to `patch`, and its report."""

from paddle_fusion.integrations.forms.attention_rules import DecoderAttention, VisionAttention
from paddle_fusion.integrations.forms.block import DecoderBlock
from paddle_fusion.integrations.forms.masks import Decoder
from paddle_fusion.integrations.forms.mlp import MLP, GatedMLP
from paddle_fusion.integrations.forms.norms import RMSNorm
from paddle_fusion.integrations.report import Report

__all__ = [
    "MLP",
    "Decoder",
    "DecoderAttention",
    "DecoderBlock",
    "GatedMLP",
    "RMSNorm",
    "Report",
    "VisionAttention",
]
