"""PaddleOCR-VL's language model: ERNIE 4.5's dense decoder, with half-split M-RoPE."""

from paddle_fusion.engine.families.family import SILU, Family

FAMILY = Family(
    model_types=("paddleocr_vl", "paddleocr_vl_text"),
    defaults={
        "vocab_size": 103424,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 18,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    },
    supported=SILU | {"use_bias": (False,)},
    biased=lambda config: [],
)
