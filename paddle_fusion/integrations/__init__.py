"""The rules from which a model family's mapping for `patch` is made, and its report."""

from paddle_fusion.integrations.decoder import DecoderAttention
from paddle_fusion.integrations.layers import MLP, GatedMLP, RMSNorm
from paddle_fusion.integrations.report import Report
from paddle_fusion.integrations.stack import Decoder, DecoderBlock
from paddle_fusion.integrations.vision import VisionAttention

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
