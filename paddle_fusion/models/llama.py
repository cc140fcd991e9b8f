"""A Llama decoder's config and weights, as Transformers names them."""

from __future__ import annotations

from typing import Any

from paddle_fusion.core import checks
from paddle_fusion.engine import DecoderWeights, LayerWeights
from paddle_fusion.models.checkpoint import Checkpoint
from paddle_fusion.models.settings import Config, completed

_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "attention_bias": False,
    "mlp_bias": False,
    "tie_word_embeddings": False,
}
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("llama",),
    "hidden_act": ("silu", "swish"),
    "qk_layer_norms": (False,),
    "rope_interleaved": (False,),
}


def decoder_config(name: str, given: Any) -> Config:
    config = completed(name, given, _DEFAULTS, _SUPPORTED)
    heads = config["num_attention_heads"]
    for key, default in (("num_key_value_heads", heads), ("head_dim", config["hidden_size"] // heads)):
        checks.integer(f"{name}.{key}", config.setdefault(key, default), 1)
    return config


def decoder_weights(checkpoint: Checkpoint, prefix: str, config: Config) -> DecoderWeights:
    vocabulary, hidden = config["vocab_size"], config["hidden_size"]
    table = f"{prefix}.embed_tokens"
    tied = config["tie_word_embeddings"] and "lm_head.weight" not in checkpoint
    # The largest weight goes first, so that its mapped pages do not add to the peak of memory.
    head = checkpoint.linear({table if tied else "lm_head": vocabulary}, hidden)
    return DecoderWeights(
        embedding=checkpoint.stored(f"{table}.weight", vocabulary, hidden),
        layers=[
            _layer(checkpoint, f"{prefix}.layers.{index}", config)
            for index in range(config["num_hidden_layers"])
        ],
        norm=checkpoint.float32(f"{prefix}.norm.weight", hidden),
        head=head,
    )


def _layer(checkpoint: Checkpoint, name: str, config: Config) -> LayerWeights:
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    q, kv = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    qkv = {f"{name}.self_attn.{part}_proj": width for part, width in (("q", q), ("k", kv), ("v", kv))}
    gate_up = {f"{name}.mlp.{part}_proj": wide for part in ("gate", "up")}
    return LayerWeights(
        attention_norm=checkpoint.float32(f"{name}.input_layernorm.weight", hidden),
        qkv=checkpoint.linear(qkv, hidden, bias=config["attention_bias"]),
        out=checkpoint.linear({f"{name}.self_attn.o_proj": hidden}, q, bias=config["attention_bias"]),
        mlp_norm=checkpoint.float32(f"{name}.post_attention_layernorm.weight", hidden),
        gate_up=checkpoint.linear(gate_up, hidden, bias=config["mlp_bias"], activation="swiglu"),
        down=checkpoint.linear({f"{name}.mlp.down_proj": hidden}, wide, bias=config["mlp_bias"]),
    )
