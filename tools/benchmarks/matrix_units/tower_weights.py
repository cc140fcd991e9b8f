"""The vision tower's weights in a form that the baselines can load without Paddle."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # teaches NumPy bfloat16
import numpy as np
from safetensors import safe_open

_VISION = "model.vision_model"
_LAYER = {
    "norm1": ["layer_norm1"],
    "qkv": [f"self_attn.{part}_proj" for part in "qkv"],
    "out": ["self_attn.out_proj"],
    "norm2": ["layer_norm2"],
    "up": ["mlp.fc1"],
    "down": ["mlp.fc2"],
}


@dataclass(frozen=True)
class Tower:
    folder: Path
    config: dict[str, Any]
    merge: int

    @property
    def side(self) -> int:
        """In patches."""
        return int(self.config["image_size"] // self.config["patch_size"])

    def weights(self) -> dict[str, np.ndarray]:
        """In float32, with matrices as [out, in], and q, k and v side by side as in ours."""
        sources = {
            "embed": [f"{_VISION}.embeddings.patch_embedding"],
            "positions": [f"{_VISION}.embeddings.position_embedding"],
            "norm": [f"{_VISION}.post_layernorm"],
            "connector": ["model.connector.modality_projection.proj"],
        }
        for index in range(self.config["num_hidden_layers"]):
            for name, parts in _LAYER.items():
                sources[f"layers.{index}.{name}"] = [f"{_VISION}.encoder.layers.{index}.{p}" for p in parts]
        with safe_open(self.folder / "model.safetensors", "np") as file:
            stored = set(file.keys())
            arrays = {
                f"{name}.{kind}": np.concatenate([file.get_tensor(f"{part}.{kind}") for part in parts])
                for name, parts in sources.items()
                for kind in ("weight", "bias")
                if f"{parts[0]}.{kind}" in stored
            }
        arrays["embed.weight"] = arrays["embed.weight"].reshape(self.config["hidden_size"], -1)
        return {name: array.astype("float32") for name, array in arrays.items()}
