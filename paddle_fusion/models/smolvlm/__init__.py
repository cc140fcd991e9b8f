"""SmolVLM and granite-docling: a SigLIP tower whose outputs replace the image tokens of a Llama decoder."""

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
