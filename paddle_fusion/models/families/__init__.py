"""One file for each family of decoders."""

from paddle_fusion.models.families import ernie_moe, ernie_vl, gemma3, glm_ocr, llama, qwen3, qwen3_moe

_MODULES = ernie_moe, ernie_vl, gemma3, glm_ocr, llama, qwen3, qwen3_moe
FAMILIES = {name: module.FAMILY for module in _MODULES for name in module.FAMILY.model_types}
