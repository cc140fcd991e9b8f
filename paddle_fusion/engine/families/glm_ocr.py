"""GLM-OCR's language model."""

from paddle_fusion.engine.families.family import PRE_NORMS, Family

FAMILY = Family(
    model_types=("glm_ocr", "glm_ocr_text"),
    defaults={"max_position_embeddings": 131072, "rms_norm_eps": 1e-5},
    norms=PRE_NORMS
    | {"attention_out_norm": "post_self_attn_layernorm", "mlp_out_norm": "post_mlp_layernorm"},
    interleaved=True,
)
