"""Converts a model's config to a `DecoderSpec`, with one module for each decoder family."""

from paddle_fusion.engine.families import (
    ernie_moe,
    ernie_vl,
    gemma3,
    glm_ocr,
    llama,
    paddleocr_vl,
    qwen,
    qwen3_moe,
)

FAMILIES = {
    model_type: family
    for family in (
        ernie_moe.FAMILY,
        ernie_vl.FAMILY,
        gemma3.FAMILY,
        glm_ocr.FAMILY,
        llama.LLAMA,
        llama.MISTRAL,
        paddleocr_vl.FAMILY,
        qwen.QWEN2,
        qwen.QWEN3,
        qwen3_moe.FAMILY,
    )
    for model_type in family.model_types
}
