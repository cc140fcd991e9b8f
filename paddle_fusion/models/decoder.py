"""Reads the decoder of a Hugging Face checkpoint, for the engine."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.engine import DecoderSpec, DecoderWeights, LayerWeights
from paddle_fusion.models.checkpoint import Checkpoint, as_tensor, widened
from paddle_fusion.models.families import FAMILIES
from paddle_fusion.models.family import HEAD_NORMS, Family, Mixture
from paddle_fusion.models.folder import model_folder, read_json
from paddle_fusion.models.settings import Config, completed
from paddle_fusion.nn import FusedLinear, FusedMoE
from paddle_fusion.rotary.config import read_config

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_PREFIXES = ("model", "model.language_model", "language_model.model")


def load_decoder(
    name_or_folder: str | os.PathLike[str],
    *,
    weight_dtype: str | None = None,
    compute_dtype: str | None = None,
) -> tuple[DecoderSpec, DecoderWeights]:
    """What `Engine` takes. Of a VLM it reads the language model, and the caller embeds the images.

    The dtypes are `FusedLinear`'s, and with neither the weights are bfloat16.
    """
    folder = model_folder(name_or_folder)
    whole = read_json(folder / "config.json")
    model_type = checks.lowered(whole.get("model_type"))
    checks.choice("model_type", model_type, list(FAMILIES))
    if whole.get("quantization_config"):
        raise ValueError("quantization_config is set; expected a checkpoint of plain float weights")
    family = FAMILIES[model_type]
    config = decoder_config("config", {"model_type": model_type} | whole.get("text_config", whole), family)
    config["tie_word_embeddings"] = whole.get("tie_word_embeddings", config["tie_word_embeddings"])
    spec, checkpoint = decoder_spec(config, family), Checkpoint(folder, weight_dtype, compute_dtype)
    prefix = next((x for x in _PREFIXES if f"{x}.embed_tokens.weight" in checkpoint), _PREFIXES[0])
    return spec, decoder_weights(checkpoint, prefix, config, family)


def decoder_config(name: str, given: Any, family: Family) -> Config:
    config = completed(name, given, {"tie_word_embeddings": False} | family.defaults, family.supported)
    for key in _SIZES:
        checks.integer(f"{name}.{key}", config.get(key), 1)
    heads = config["num_attention_heads"]
    for key, default in (("num_key_value_heads", heads), ("head_dim", config["hidden_size"] // heads)):
        checks.integer(f"{name}.{key}", config.setdefault(key, default), 1)
    return config


def decoder_spec(config: Config, family: Family) -> DecoderSpec:
    layers, kinds = range(config["num_hidden_layers"]), config.get("layer_types")
    if kinds and (len(kinds) != len(layers) or not set(kinds) <= {"full_attention", "sliding_attention"}):
        raise ValueError(
            f"layer_types is {kinds}; expected full or sliding attention for each of {len(layers)} layers"
        )
    sliding = [kinds[i] == "sliding_attention" if kinds else family.is_sliding(config, i) for i in layers]
    if any(sliding):
        checks.integer("sliding_window", config.get("sliding_window"), 1)
    rope, window_rope = (
        read_config(config, kind) | {"interleaved": family.interleaved}
        for kind in ("full_attention", "sliding_attention" if any(sliding) else "full_attention")
    )
    return DecoderSpec(
        hidden_size=config["hidden_size"],
        num_heads=config["num_attention_heads"],
        num_kv_heads=config["num_key_value_heads"],
        head_dim=config["head_dim"],
        max_length=config["max_position_embeddings"],
        rope=rope,
        window_rope=None if window_rope == rope else window_rope,
        norm_eps=config["rms_norm_eps"],
        # A config's window counts the query's own key.
        windows=[config["sliding_window"] - 1 if x else None for x in sliding],
        **family.spec(config),
    )


def decoder_weights(checkpoint: Checkpoint, prefix: str, config: Config, family: Family) -> DecoderWeights:
    vocabulary, hidden = config["vocab_size"], config["hidden_size"]
    table = f"{prefix}.embed_tokens"
    tied = config["tie_word_embeddings"] and "lm_head.weight" not in checkpoint
    # The largest weight goes first, so that its mapped pages do not add to the peak of memory.
    head = checkpoint.linear({table if tied else "lm_head": vocabulary}, hidden)
    reader = _LayerReader(checkpoint, config, family)
    return DecoderWeights(
        embedding=checkpoint.stored(f"{table}.weight", vocabulary, hidden),
        layers=[
            reader.layer(f"{prefix}.layers.{index}", index) for index in range(config["num_hidden_layers"])
        ],
        norm=checkpoint.float32(f"{prefix}.norm.weight", hidden),
        head=head,
    )


class _LayerReader:
    def __init__(self, checkpoint: Checkpoint, config: Config, family: Family) -> None:
        self.checkpoint, self.config, self.family, self.hidden = (
            checkpoint,
            config,
            family,
            config["hidden_size"],
        )

    def layer(self, name: str, index: int) -> LayerWeights:
        checkpoint, config, hidden = self.checkpoint, self.config, self.hidden
        parts: dict[str, Any] = {
            ours: checkpoint.float32(
                f"{name}.{theirs}.weight", config["head_dim"] if ours in HEAD_NORMS else hidden
            )
            for ours, theirs in self.family.norms.items()
        }
        q, kv = (
            config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads")
        )
        qkv = {f"{name}.self_attn.{part}_proj": width for part, width in (("q", q), ("k", kv), ("v", kv))}
        bias = config.get("attention_bias", False)
        parts["qkv"] = checkpoint.linear(qkv, hidden, bias=bias)
        parts["out"] = checkpoint.linear({f"{name}.self_attn.o_proj": hidden}, q, bias=bias)
        if (mixture := self.family.mixture(config, index)) is None:
            return LayerWeights(**parts, **self._mlp(f"{name}.mlp", config["intermediate_size"]))
        if mixture.shared_width:
            parts |= self._mlp(f"{name}.mlp.shared_experts", mixture.shared_width)
        for kind, key in zip(range(len(mixture.widths)), ("moe", "image_moe"), strict=False):
            parts[key] = self._moe(f"{name}.mlp", mixture, kind)
        return LayerWeights(**parts)

    def _mlp(self, name: str, width: int) -> dict[str, FusedLinear]:
        checkpoint, bias = self.checkpoint, self.config.get("mlp_bias", False)
        gate_up = {f"{name}.{part}_proj": width for part in ("gate", "up")}
        if f"{name}.gate_up_proj.weight" in checkpoint:
            gate_up = {f"{name}.gate_up_proj": 2 * width}
        return {
            "gate_up": checkpoint.linear(gate_up, self.hidden, bias=bias, activation=self.family.activation),
            "down": checkpoint.linear({f"{name}.down_proj": self.hidden}, width, bias=bias),
        }

    def _moe(self, name: str, mixture: Mixture, kind: int) -> FusedMoE:
        checkpoint, hidden, count, width = self.checkpoint, self.hidden, mixture.count, mixture.widths[kind]
        shape = (count, hidden) if mixture.router_is_transposed else (hidden, count)
        router = widened(checkpoint.mapped(f"{name}.{mixture.routers[kind]}", shape))
        bias = mixture.bias and checkpoint.float32(f"{name}.{mixture.bias}", len(mixture.widths), count)[kind]
        if f"{name}.experts.down_proj" in checkpoint:
            gate_up: Any = self._stacked(
                f"{name}.experts.gate_up_proj", count, hidden, 2 * width, name, width
            )
            down = self._stacked(f"{name}.experts.down_proj", count, width, hidden, name, width)
        else:
            names = [f"{name}.experts.{kind * count + index}" for index in range(count)]
            gate_up = (
                [checkpoint.stored(f"{x}.{part}_proj.weight", width, hidden).T for part in ("gate", "up")]
                for x in names
            )
            down = (checkpoint.stored(f"{x}.down_proj.weight", hidden, width).T for x in names)
        return FusedMoE(
            paddle.to_tensor(router.T if mixture.router_is_transposed else router),
            gate_up,
            down,
            bias=bias,
            activation=self.family.activation,
            weight_dtype=checkpoint.weight_dtype,
            compute_dtype=checkpoint.compute_dtype,
            **mixture.routing,
        )

    def _stacked(
        self, key: str, count: int, inputs: int, outputs: int, mlp: str, width: int
    ) -> Iterator[Tensor]:
        """Transformers 4 stores a stack as [experts, in, out], and 5 as [experts, out, in]."""
        name, shape = (
            ("down_proj", (width, self.hidden))
            if width != self.hidden
            else ("gate_up_proj", (width, 2 * width))
        )
        if self.checkpoint.shape(f"{mlp}.experts.{name}")[1:] == shape:
            return map(as_tensor, self.checkpoint.mapped(key, (count, inputs, outputs)))
        return (as_tensor(x).T for x in self.checkpoint.mapped(key, (count, outputs, inputs)))
