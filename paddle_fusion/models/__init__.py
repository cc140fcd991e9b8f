"""Model families, read from Hugging Face checkpoints into what the engine runs."""

from paddle_fusion.models.decoder import load_decoder
from paddle_fusion.models.smolvlm.model import SmolVLM

__all__ = ["SmolVLM", "load_decoder"]
