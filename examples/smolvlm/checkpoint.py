"""Reads a Hugging Face checkpoint one tensor at a time, so that it is never in memory twice."""

from __future__ import annotations

from pathlib import Path

import ml_dtypes
import numpy as np
import paddle
from paddle import Tensor
from safetensors import SafetensorError, safe_open

from paddle_fusion import nn


class Checkpoint:
    def __init__(self, folder: Path, weight_dtype: str, compute_dtype: str | None = None) -> None:
        self.weight_dtype, self.compute_dtype = weight_dtype, compute_dtype
        self._files: dict[str, Path] = {}
        for path in sorted(folder.glob("*.safetensors")):
            try:
                with safe_open(path, "np") as file:
                    self._files |= dict.fromkeys(file.keys(), path)
            except SafetensorError as error:
                raise ValueError(f"cannot read {path}: {error}") from error

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def array(self, name: str) -> np.ndarray:
        if name not in self:
            raise ValueError(f"the checkpoint has no {name}; expected SmolVLM's weights as safetensors")
        with safe_open(self._files[name], "np") as file:  # closing it unmaps the pages read
            return file.get_tensor(name)

    def stored(self, name: str) -> Tensor:
        """A tensor in the checkpoint's own dtype."""
        return _to_tensor(self.array(name))

    def float32(self, name: str) -> Tensor:
        return paddle.to_tensor(self.array(name).astype("float32"))

    def rms_norm(self, name: str, eps: float) -> nn.RMSNorm:
        weight = self.float32(f"{name}.weight")
        norm = nn.RMSNorm(len(weight), eps)
        norm.weight.set_value(weight)
        norm.weight.stop_gradient = True
        return norm

    def layer_norm(self, name: str, eps: float) -> paddle.nn.LayerNorm:
        weight, bias = self.float32(f"{name}.weight"), self.float32(f"{name}.bias")
        norm = paddle.nn.LayerNorm(len(weight), eps)
        norm.set_state_dict({"weight": weight, "bias": bias})
        norm.weight.stop_gradient = norm.bias.stop_gradient = True
        return norm

    def linear(self, *names: str, activation: str | None = None) -> nn.FusedLinear:
        """The named layers side by side. PyTorch stores their weights as [out, in]."""
        weight = np.concatenate([self.array(f"{name}.weight") for name in names])
        bias = None
        if f"{names[0]}.bias" in self:
            bias = paddle.concat([self.float32(f"{name}.bias") for name in names])
        weight = _to_tensor(weight.reshape(len(weight), -1)).T
        return nn.FusedLinear(
            weight,
            bias,
            weight_dtype=self.weight_dtype,
            activation=activation,
            compute_dtype=self.compute_dtype,
        )


def _to_tensor(array: np.ndarray) -> Tensor:
    # Paddle reads uint16 as the bits of bfloat16.
    return paddle.to_tensor(array.view("uint16") if array.dtype == ml_dtypes.bfloat16 else array)
