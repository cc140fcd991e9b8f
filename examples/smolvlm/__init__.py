"""SmolVLM on the fused operators: `python -m examples.smolvlm [IMAGE] [PROMPT]`.

chelsea.png, the default image, is by Stefan van der Walt, who released it under CC0. It comes from
scikit-image.
"""

from pathlib import Path

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_IMAGE = Path(__file__).with_name("chelsea.png")
DEFAULT_QUESTION = "What animal is this?"
