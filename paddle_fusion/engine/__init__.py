"""Batched generation. A model is a `DecoderSpec` and its weights; an `Engine` runs `Request`s on it."""

from paddle_fusion.engine.engine import Engine
from paddle_fusion.engine.request import Generation, Request
from paddle_fusion.engine.spec import DecoderSpec
from paddle_fusion.engine.weights import DecoderWeights, LayerWeights

__all__ = ["DecoderSpec", "DecoderWeights", "Engine", "Generation", "LayerWeights", "Request"]
