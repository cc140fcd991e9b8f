"""The structs of custom_ops/api and custom_ops/cuda/kernels.h, for ctypes."""

from __future__ import annotations

import ctypes
from ctypes import c_bool, c_char_p, c_float, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

DTYPE_NUMBERS = {"float32": 0, "bfloat16": 1, "float16": 2, "int32": 5, "int64": 6}
ITEM_SIZES = {"float32": 4, "bfloat16": 2, "float16": 2, "int32": 4, "int64": 8}
ACTIVATION_NUMBERS = {"gelu": 1, "gelu_tanh": 2, "silu": 4, "relu": 5}
UNLIMITED = 2**40  # a window's reach


def _struct(name: str, *runs: tuple[Any, str]) -> Any:
    """Each run is a type and the names of the fields that have it. Fields that are not given are zero."""
    fields = [(field, kind) for kind, names in runs for field in names.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


Array = _struct("Array", (c_void_p, "data"), (c_int32, "dtype"))
Heads = _struct("Heads", (Array, "base"), (c_int64, "batch_stride token_stride head_stride"))
_NORM_OPTIONS = ((c_int64, "rows width"), (c_float, "eps weight_offset"), (c_bool, "centred"))
NormArgs = _struct("NormArgs", (Array, "x residual weight bias out sum"), *_NORM_OPTIONS)
NormGradArgs = _struct(
    "NormGradArgs",
    (Array, "x weight out_grad sum_grad x_grad residual_grad weight_grad bias_grad"),
    *_NORM_OPTIONS,
)
ActivationArgs = _struct(
    "ActivationArgs", (Array, "x up bias out"), (c_int64, "rows width stride"), (c_int32, "activation")
)
ActivationGradArgs = _struct(
    "ActivationGradArgs", (ActivationArgs, "forward"), (Array, "x_grad up_grad bias_grad")
)
HeadNorm = _struct("HeadNorm", (Array, "weight"), (c_float, "eps weight_offset"))
RopeStream = _struct(
    "RopeStream",
    (Heads, "source target"),
    (c_int64, "groups heads source_group_stride target_group_stride"),
    (Array, "cos sin"),
    (c_int64, "table_batch_stride table_row_stride table_rows width"),
    (HeadNorm, "norm"),
)
RopeArgs = _struct(
    "RopeArgs",
    (RopeStream * 3, "streams"),
    (c_int32, "stream_count"),
    (Array, "positions"),
    (c_int64, "positions_batch_stride batch tokens head_dim"),
    (c_bool, "interleaved transposed"),
)
Mask = _struct("Mask", (Heads, "rows"), (c_int64, "key_stride"))
Paging = _struct("Paging", (Array, "table lengths"), (c_int64, "table_stride page_size pages"))
AttentionArgs = _struct(
    "AttentionArgs",
    (Heads, "q k v out"),
    (Mask, "mask"),
    (Paging, "paging"),
    (Array, "query_offsets key_offsets"),
    (c_void_p, "lse stats"),
    (c_int64, "batch queries keys heads kv_heads head_dim left right"),
    (c_float, "scale softcap dropout"),
    (c_int32, "seed compute"),
)
PenaltyArgs = _struct(
    "PenaltyArgs", (Array, "logits ids"), (c_int64, "rows vocabulary history"), (c_float, "penalty")
)


class Library:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))

    def launch(self, kernel: str, args: Any, *pointers: int | None) -> None:
        """`pointers` are the scratch, if the kernel takes one, and the stream."""
        function = getattr(self._library, f"pf_cuda_{kernel}")
        function.restype = c_char_p
        if failure := function(ctypes.byref(args), *map(c_void_p, pointers)):
            raise RuntimeError(f"pf_cuda_{kernel}: {failure.decode()}")

    def scratch_floats(self, kernel: str, args: Any) -> int:
        function = getattr(self._library, f"pf_cuda_{kernel}_scratch")
        function.restype = c_int64
        return function(ctypes.byref(args))
