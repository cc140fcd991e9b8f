"""Llama."""

from paddle_fusion.models.family import SILU, Family

FAMILY = Family(
    model_types=("llama",),
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "attention_bias": False,
        "mlp_bias": False,
    },
    supported=SILU | {"model_type": ("llama",), "qk_layer_norms": (False,), "rope_interleaved": (False,)},
)
