"""Gemma 3 text."""

from paddle_fusion.engine.families.family import HEAD_NORMS, Family

FAMILY = Family(
    model_types=("gemma3_text",),
    defaults={
        "head_dim": 256,
        "num_key_value_heads": 4,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": True,
    },
    supported={"hidden_activation": ("gelu_pytorch_tanh",), "use_bidirectional_attention": (False,)},
    norms={
        "attention_norm": "input_layernorm",
        "attention_out_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_out_norm": "post_feedforward_layernorm",
        **HEAD_NORMS,
    },
    activation="geglu",
    spec=lambda config: {
        "weight_offset": 1.0,
        "embedding_scale": config["hidden_size"] ** 0.5,
        "scale": config["query_pre_attn_scalar"] ** -0.5,
        "logit_softcap": config.get("final_logit_softcapping"),
    },
    has_window=lambda config: True,
    is_sliding=lambda config, layer: (layer + 1) % config["sliding_window_pattern"] > 0,
)
