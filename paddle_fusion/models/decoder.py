"""Reads the decoder of a Hugging Face checkpoint, for the engine."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.config import Config
from paddle_fusion.engine import DecoderSpec, DecoderWeights, LayerWeights
from paddle_fusion.engine.families.family import HEAD_NORMS, ExpertLayout, Family
from paddle_fusion.engine.families.reading import decoder_config
from paddle_fusion.models.checkpoint import Checkpoint, as_tensor, widened
from paddle_fusion.models.folder import model_config, model_folder
from paddle_fusion.nn import FusedLinear, FusedMoE

_PREFIXES = ("model.", "model.language_model.", "model.text_model.", "language_model.model.", "")


def load_decoder(
    name_or_folder: str | os.PathLike[str],
    *,
    weight_dtype: str | None = None,
    compute_dtype: str | None = None,
) -> tuple[DecoderSpec, DecoderWeights]:
    """What `Engine` takes. Of a VLM it reads the language model, and the caller embeds the images.

    The dtypes are `FusedLinear`'s, and with neither the weights keep the checkpoint's dtype.
    """
    folder = model_folder(name_or_folder)
    config = model_config(folder)
    return DecoderSpec.from_config(config), decoder_weights(
        Checkpoint(folder, weight_dtype, compute_dtype), config
    )


def decoder_weights(checkpoint: Checkpoint, given: Config) -> DecoderWeights:
    family, config = decoder_config(given)
    for key in ("vocab_size", "intermediate_size"):
        checks.integer(f"config.{key}", config.get(key), 1)
    vocabulary, hidden = config["vocab_size"], config["hidden_size"]
    prefix = next((x for x in _PREFIXES if f"{x}norm.weight" in checkpoint), _PREFIXES[0])
    table, head_name = f"{prefix}embed_tokens", "lm_head"
    if config["tie_word_embeddings"]:  # either name may hold the weight
        if f"{head_name}.weight" not in checkpoint:
            head_name = table
        elif f"{table}.weight" not in checkpoint:
            table = head_name
    # The largest weight goes first, so that its mapped pages do not add to the peak of memory.
    head = checkpoint.linear({head_name: vocabulary}, hidden)
    reader = _LayerReader(checkpoint, config, family)
    return DecoderWeights(
        embedding=checkpoint.stored(f"{table}.weight", vocabulary, hidden),
        layers=[reader.layer(f"{prefix}layers.{i}", i) for i in range(config["num_hidden_layers"])],
        norm=checkpoint.float32(f"{prefix}norm.weight", hidden),
        head=head,
    )


class _LayerReader:
    def __init__(self, checkpoint: Checkpoint, config: Config, family: Family) -> None:
        self.checkpoint, self.config, self.family = checkpoint, config, family
        self.hidden, self.biased = config["hidden_size"], family.biased(config)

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
        parts["qkv"] = checkpoint.linear(qkv, hidden, bias="qkv" in self.biased)
        parts["out"] = checkpoint.linear({f"{name}.self_attn.o_proj": hidden}, q, bias="out" in self.biased)
        if (experts := self.family.experts(config, index)) is None:
            return LayerWeights(**parts, **self._mlp(f"{name}.mlp", config["intermediate_size"]))
        if experts.shared_width:
            parts |= self._mlp(f"{name}.mlp.shared_experts", experts.shared_width)
        for kind, key in zip(range(len(experts.widths)), ("moe", "image_moe"), strict=False):
            parts[key] = self._moe(f"{name}.mlp", experts, kind)
        return LayerWeights(**parts)

    def _mlp(self, name: str, width: int) -> dict[str, FusedLinear]:
        checkpoint, bias = self.checkpoint, "mlp" in self.biased
        gate_up = {f"{name}.{part}_proj": width for part in ("gate", "up")}
        if f"{name}.gate_up_proj.weight" in checkpoint:
            gate_up = {f"{name}.gate_up_proj": 2 * width}
        return {
            "gate_up": checkpoint.linear(gate_up, self.hidden, bias=bias, activation=self.family.activation),
            "down": checkpoint.linear({f"{name}.down_proj": self.hidden}, width, bias=bias),
        }

    def _moe(self, name: str, experts: ExpertLayout, kind: int) -> FusedMoE:
        checkpoint, hidden, count, width = self.checkpoint, self.hidden, experts.count, experts.widths[kind]
        shape = (count, hidden) if experts.router_is_transposed else (hidden, count)
        router = widened(checkpoint.mapped(f"{name}.{experts.routers[kind]}", shape))
        bias = experts.bias and checkpoint.float32(f"{name}.{experts.bias}", len(experts.widths), count)[kind]
        gate_up: Iterator[Tensor | list[Tensor]]
        if f"{name}.experts.down_proj" in checkpoint:
            gate_up, down = self._stacks(f"{name}.experts", count, width)
        else:
            names = [f"{name}.experts.{kind * count + index}" for index in range(count)]
            gate_up = (
                [checkpoint.stored(f"{x}.{part}_proj.weight", width, hidden).T for part in ("gate", "up")]
                for x in names
            )
            down = (checkpoint.stored(f"{x}.down_proj.weight", hidden, width).T for x in names)
        return FusedMoE(
            paddle.to_tensor(router.T if experts.router_is_transposed else router),
            gate_up,
            down,
            bias=bias,
            activation=self.family.activation,
            weight_dtype=checkpoint.weight_dtype(f"{name}.experts"),
            compute_dtype=checkpoint.compute_dtype,
            **experts.routing,
        )

    def _stacks(self, name: str, count: int, width: int) -> Iterator[Iterator[Tensor]]:
        """Transformers 4 stores a stack as [experts, in, out], and 5 as [experts, out, in]."""
        shapes = {"gate_up_proj": (self.hidden, 2 * width), "down_proj": (width, self.hidden)}
        oblong = "down_proj" if width != self.hidden else "gate_up_proj"
        is_transposed = self.checkpoint.shape(f"{name}.{oblong}")[1:] != shapes[oblong]
        for key, shape in shapes.items():
            stored = shape[::-1] if is_transposed else shape
            stack = self.checkpoint.mapped(f"{name}.{key}", (count, *stored))
            yield (as_tensor(x).T if is_transposed else as_tensor(x) for x in stack)
