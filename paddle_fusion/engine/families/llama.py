"""Llama, and Mistral, which adds a sliding window."""

from dataclasses import replace

from paddle_fusion.engine.families.family import SILU, Family

LLAMA = Family(
    model_types=("llama", "vllama3"),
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
    supported=SILU | {"qk_layer_norms": (False,), "rope_interleaved": (False,)},
)
MISTRAL = Family(
    model_types=("mistral",),
    defaults=LLAMA.defaults
    | {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    has_window=lambda config: True,
    biased=lambda config: [],
)
# For a config with no `model_type`. Families differ on which layers `use_sliding_window` means.
UNNAMED = replace(
    LLAMA, supported={**LLAMA.supported, "use_sliding_window": (None,)}, has_window=lambda config: True
)
