"""What a model family implies where its config is silent. `python -m tools.rotary_families` lists it."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any

DEFAULTS_FILE = Path(__file__).with_name("defaults.json")

# Families whose code is not in Transformers.
_OTHERS: dict[str, dict[str, Any]] = {
    "chatglm": {"layers": {"": {"partial_rotary_factor": 0.5}}, "interleaved": True}
}


@cache
def table() -> dict[str, dict[str, Any]]:
    return _OTHERS | json.loads(DEFAULTS_FILE.read_text())


def implied_by(model_type: str) -> dict[str, Any]:
    """Empty for a family that is not known. Each entry is optional:

    - sizes: defaults of head_dim and its like.
    - layers: by layer type, or under "" for all, defaults of the rope parameters. `ignores` has the fields
      beside them that do not apply there, and `beside_scaling` replaces those where the config has any.
    - interleaved: the family pairs adjacent channels, and not the two halves of a head.
    - refuses: the fields that the family reads in a way that `from_config` does not.
    - whole_heads: the family's plain RoPE takes no account of partial_rotary_factor.
    """
    return table().get(model_type) or table().get(f"{model_type}_text", {})
