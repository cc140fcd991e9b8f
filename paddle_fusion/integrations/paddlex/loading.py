"""Loads PaddleOCR-VL's checkpoint one tensor at a time, never keeping a linear layer in float32."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from paddle import nn
from paddle.nn.initializer.lazy_init import lazy_init_helper

# PaddleX's `generation` package is in an import cycle, and cannot be the first to be imported.
from paddlex.inference.models.common.transformers.transformers.model_utils import (
    GenerationConfig,
    no_init_weights,
)
from paddlex.inference.models.doc_vlm.modeling import PaddleOCRVLForConditionalGeneration

from paddle_fusion.core.stock_layers import Linear
from paddle_fusion.integrations.plan import set_packed_weight
from paddle_fusion.models.checkpoint import Checkpoint, as_tensor, widened
from paddle_fusion.models.folder import weight_files
from paddle_fusion.native import loader
from paddle_fusion.nn.frozen import FrozenWeight
from paddle_fusion.nn.model_linears import holders_of

if TYPE_CHECKING:
    from paddlex.inference.models.doc_vlm.modeling.paddleocr_vl._config import PaddleOCRVLConfig

_LOCK = threading.RLock()
_POOLING = re.compile(r"(.*head\.attention\.)([qkv])_proj\.(\w+)")  # stored as one in_proj


@contextmanager
def packed_on_loading(weight_dtype: str | None, compute_dtype: str | None) -> Iterator[None]:
    """Within the block, and in this thread, PaddleX's predictors load PaddleOCR-VL this way."""
    cls, thread = PaddleOCRVLForConditionalGeneration, threading.current_thread()

    def from_pretrained(folder: str | Path, *args: object, **options: object) -> nn.Layer:
        as_predictors_do = not args and options == {"dtype": "float32", "convert_from_hf": True}
        if (
            as_predictors_do
            and threading.current_thread() is thread
            and weight_files(Path(folder))[0].is_file()
        ):
            return _model(Path(folder), weight_dtype, compute_dtype)
        return original(folder, *args, **options)

    with _LOCK:
        original, own = cls.from_pretrained, vars(cls).get("from_pretrained")
        cls.from_pretrained = staticmethod(from_pretrained)
        try:
            yield
        finally:
            del cls.from_pretrained
            if own:
                cls.from_pretrained = own


def _model(folder: Path, weight_dtype: str | None, compute_dtype: str | None) -> nn.Layer:
    checkpoint, cls = Checkpoint(folder), PaddleOCRVLForConditionalGeneration
    config = cls.config_class.from_pretrained(str(folder))
    config.dtype = "float32"
    with _without_values(), no_init_weights():
        model = cls(config)
    with suppress(Exception):  # as in PaddleX, where the file is optional
        model.generation_config = GenerationConfig.from_pretrained(str(folder))

    holders = holders_of(model.sublayers())
    for path, layer in model.named_sublayers():
        for name, parameter in list(layer.named_parameters(include_sublayers=False)):
            is_matrix = isinstance(layer, Linear) and name == "weight"
            shape = parameter.shape[::-1] if is_matrix else parameter.shape
            stored = _stored(checkpoint, config, f"{path}.{name}", shape)
            parameter._init_func = None
            if is_matrix and weight_dtype and len(holders[parameter]) == 1 and "head.attention" not in path:
                gated = path.endswith("up_gate_proj")
                weight = FrozenWeight(as_tensor(stored).T, weight_dtype, compute_dtype, gated=gated)
                weight.name, weight.dtype, weight.stop_gradient = parameter.name, parameter.dtype, False
                set_packed_weight(layer, "weight", weight)
            else:
                wide = as_tensor(widened(stored))
                (wide.T if is_matrix else wide).contiguous()._share_underline_tensor_to(parameter)
    loader.release_free_memory()
    return model


class _InThisThread:
    def __init__(self) -> None:
        self._thread = threading.current_thread()

    def __bool__(self) -> bool:
        return threading.current_thread() is self._thread


@contextmanager
def _without_values() -> Iterator[None]:
    """`paddle.LazyGuard`, but layers that other threads build meanwhile still get their values."""
    helper = lazy_init_helper()
    before, helper._state = helper._state, helper._state or _InThisThread()
    try:
        yield
    finally:
        helper._state = before


def _stored(checkpoint: Checkpoint, config: PaddleOCRVLConfig, key: str, shape: list[int]) -> np.ndarray:
    """In the checkpoint's dtype, with the outputs along the first axis."""
    rows, *rest = shape
    if pooling := _POOLING.fullmatch(key):
        prefix, part, kind = pooling.groups()
        return np.split(checkpoint.mapped(f"{prefix}in_proj_{kind}", (3 * rows, *rest)), 3)["qkv".index(part)]
    if "up_gate_proj" in key:
        merged, parts = "up_gate_proj", {"gate_proj": rows // 2, "up_proj": rows // 2}
    elif "qkv_proj" in key:
        kv = config.num_key_value_heads * config.head_dim
        merged, parts = "qkv_proj", {"q_proj": rows - 2 * kv, "k_proj": kv, "v_proj": kv}
    else:
        return checkpoint.mapped(key, tuple(shape))
    return np.concatenate(
        [checkpoint.mapped(key.replace(merged, name), (n, *rest)) for name, n in parts.items()]
    )
