"""The Paddle objects and helpers that the extension module uses.

custom_ops/bindings/python/tensors.h looks them up by name.
"""

from __future__ import annotations

import threading
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core

CPU = paddle.CPUPlace()
# True if no tensor can be anywhere but on the CPU, which saves reading each one's place. It starts no device.
ONLY_CPU_EXISTS = not (
    paddle.is_compiled_with_cuda()
    or paddle.is_compiled_with_xpu()
    or paddle.device.get_all_custom_device_type()
)
MAIN_THREAD = threading.main_thread().ident  # the only one that hears signals
EXCHANGE_API = getattr(Tensor, "__dlpack_c_exchange_api__", None)

# In the order of DType in custom_ops/api/array.h. A tensor's dtype is of one enumeration or the other,
# by FLAGS_enable_pir_api.
_NEW, _OLD = core.DataType, core.VarDesc.VarType
DTYPES = (_NEW.FLOAT32, _NEW.BFLOAT16, _NEW.FLOAT16, _NEW.INT8, _NEW.BOOL, _NEW.INT32, _NEW.INT64)
_OLD_DTYPES = (_OLD.FP32, _OLD.BF16, _OLD.FP16, _OLD.INT8, _OLD.BOOL, _OLD.INT32, _OLD.INT64)
KNOWN_DTYPES = tuple((dtype, number) for known in (DTYPES, _OLD_DTYPES) for number, dtype in enumerate(known))
_TYPE_STRINGS = ("<f4", "<u2", "<f2", "|i1", "|b1", "<i4", "<i8")  # Paddle reads uint16 as bfloat16

empty, empty_like = core.eager.ops.empty, core.eager.ops.empty_like  # `paddle.empty` takes six times as long
is_grad_enabled = core._has_grad
# Bound to any tensor, for the module to take their C functions.
_ANY = empty([1], _NEW.FLOAT32, CPU)
is_dense, is_initialized, is_contiguous = _ANY.is_dense, _ANY._is_initialized, _ANY.is_contiguous
data_ptr, bump_inplace_version = _ANY.data_ptr, _ANY._bump_inplace_version


def wrap(owner: Any, address: int, shape: list[int], dtype_number: int) -> Tensor:
    """A tensor on the memory at `address`, which keeps `owner` alive."""
    interface = {
        "data": (address, False),
        "shape": tuple(shape),
        "typestr": _TYPE_STRINGS[dtype_number],
        "version": 3,
    }
    array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    return from_numpy(array, share=True)


class _Owning(np.ndarray):
    owner: object


def owning(owner: object) -> Tensor:
    """A float32 tensor of [1.0], which keeps `owner` alive for as long as Paddle keeps its memory."""
    array = _Owning(1, np.float32)
    array[0], array.owner = 1, owner
    return from_numpy(array, share=True)


def from_numpy(array: np.ndarray, share: bool = False) -> Tensor:
    """A CPU tensor of a contiguous array that is not empty. Tensor's constructor takes ten times as long."""
    tensor = empty_like(_ANY, _NEW.FLOAT32, CPU)
    tensor.get_tensor().set(array, CPU, share)
    return tensor
