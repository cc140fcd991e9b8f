"""The PyTorch baselines. The fastest variant depends on the CPU, so all of them are timed."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.ao.quantization import per_channel_dynamic_qconfig, quantize_dynamic
from torch.nn.functional import scaled_dot_product_attention

from tools.benchmarks.matrix_units.tower_pytorch import Encoder, Layer
from tools.benchmarks.matrix_units.tower_weights import Tower

Contenders = dict[str, Callable[[], object]]

torch.set_grad_enabled(False)
warnings.filterwarnings("ignore", "(?s).*deprecated")  # its eager quantisation is


class Packed(nn.Module):
    """A linear as `torch.compile` freezes it: weights in oneDNN's layout, and GELU fused."""

    def __init__(self, layer: nn.Linear, rows: int) -> None:
        super().__init__()
        self.weight, self.bias = torch.ops.mkldnn._reorder_linear_weight(layer.weight, rows), layer.bias
        self.epilogue: tuple[str, list[float], str] = ("none", [], "")

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, *self.epilogue)


def _packed(model: nn.Module, rows: int) -> nn.Module:
    for name, child in list(model.named_children()):
        setattr(model, name, Packed(child, rows) if isinstance(child, nn.Linear) else _packed(child, rows))
    if isinstance(model, Layer):
        model.up.epilogue, model.gelu = ("gelu", [], "tanh"), nn.Identity()
    return model


def _narrowed(model: nn.Module, x: Tensor, rows: int) -> dict[str, Callable[[], Tensor]]:
    contenders: dict[str, Callable[[], Tensor]] = {
        "bfloat16": partial(deepcopy(model).bfloat16(), x.bfloat16())
    }
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        contenders["bfloat16 packed"] = partial(_packed(deepcopy(model).bfloat16(), rows), x.bfloat16())
    for engine in ("onednn", "fbgemm"):
        if engine in torch.backends.quantized.supported_engines:
            torch.backends.quantized.engine = engine  # the packed weights keep it
            quantized = quantize_dynamic(model, {nn.Linear: per_channel_dynamic_qconfig})
            contenders[f"int8 {engine}"] = partial(quantized, x)
    return contenders


def linear(threads: int, rows: int, depth: int, width: int) -> Contenders:
    torch.set_num_threads(threads)
    layer, x = nn.Linear(depth, width), torch.randn(rows, depth)
    contenders: Contenders = {"float32 oneDNN": partial(Packed(layer, rows).forward, x)}
    if torch.backends.mkl.is_available():
        packed = torch.ops.mkl._mkl_reorder_linear_weight(layer.weight, rows)
        contenders["float32 MKL"] = partial(
            torch.ops.mkl._mkl_linear, x, packed, layer.weight, layer.bias, rows
        )
    return contenders | _narrowed(nn.Sequential(layer), x, rows)


def attention(threads: int, tokens: int, heads: int, key_heads: int, size: int, causal: bool) -> Contenders:
    torch.set_num_threads(threads)
    qkv = [torch.randn(1, count, tokens, size) for count in (heads, key_heads, key_heads)]
    attend = partial(scaled_dot_product_attention, is_causal=causal, enable_gqa=heads != key_heads)
    return {"float32": partial(attend, *qkv), "bfloat16": partial(attend, *(x.bfloat16() for x in qkv))}


def _as_array(run: Callable[[], Tensor]) -> np.ndarray:
    return run().float().numpy()


def tower(threads: int, model: Tower, tile: np.ndarray) -> Contenders:
    torch.set_num_threads(threads)
    contenders = _narrowed(Encoder(model), torch.from_numpy(tile), model.side**2)
    return {mode: partial(_as_array, run) for mode, run in contenders.items()}
