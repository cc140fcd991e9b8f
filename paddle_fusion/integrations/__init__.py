"""`patch(model)`, and the rules from which a model family's mapping is made."""

from paddle_fusion.integrations.decoder import Decoder, DecoderAttention
from paddle_fusion.integrations.layers import MLP, GatedMLP, RMSNorm
from paddle_fusion.integrations.patching import patch, unpatch
from paddle_fusion.integrations.report import Report
from paddle_fusion.integrations.vision import VisionAttention

__all__ = [
    "MLP",
    "Decoder",
    "DecoderAttention",
    "GatedMLP",
    "RMSNorm",
    "Report",
    "VisionAttention",
    "patch",
    "unpatch",
]
