"""Stand-ins for the built-in kernels that Paddle's CPU wheel lacks, each as strict as its contract.

They replace functions of `paddle._C_ops`. The installed Paddle's Python wrappers and its own parser
of the op's arguments still see every call. tests/backends/test_stand_ins.py holds each signature to Paddle's
headers. An output that is not simulated is a tensor with no memory, as an absent one is in Paddle.
"""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from types import FunctionType, ModuleType
from typing import Any

import paddle
from paddle import Tensor, _C_ops
from paddle.base import core
from paddle.pir.core import datatype_to_vartype as _VAR_TYPES

import paddle_fusion.core.device
from paddle_fusion.core.tensors import dtype_name, needs_gradient
from tools.simulated_device import traffic
from tools.simulated_device.devices import Device

# Paddle 3.3 renamed the op behind `fused_rms_norm`.
_NAMES = {"rms_norm": "fused_rms_norm_quant"} if hasattr(_C_ops, "fused_rms_norm_quant") else {}
_REAL_SWIGLU = _C_ops.swiglu
_CLOSED_ATTENTION = ("iluvatar_gpu", "metax_gpu")
_CUDA_KINDS = ("gpu", "rocm", *_CLOSED_ATTENTION)
_FUSED = re.compile("swiglu|rms_norm|rotary|flash_attn|attention")  # `Device.kernels` says which it has
_GRID_LIMIT = 65535  # of a launch's y and z, which hold the batch
_SHARED_FLOATS = 2**14  # a card with 64 KiB of shared memory
_CUTLASS_KEYS = 64  # in a tile


class XPUVersion(enum.Enum):
    XPU1, XPU2, XPU3 = range(3)


def enforce(holds: object, rule: str) -> None:
    if not holds:
        raise RuntimeError(f"the simulated kernel refuses: {rule}")


def _absent(*inputs: Tensor | None) -> None:
    enforce(all(x is None for x in inputs), "an optional input is not simulated")


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Tensor:
    """[B, S, H, D]. As in real kernels, `causal` is aligned top-left and a row with no key is NaN."""
    enforce(q.ndim == 4 and k.shape == v.shape and q.shape[2] % k.shape[2] == 0, "bad shapes")
    enforce(q.dtype == k.dtype == v.dtype, "q, k and v differ in dtype")
    query, key, value = (x.astype("float64").transpose([0, 2, 1, 3]) for x in (q, k, v))
    key, value = (paddle.repeat_interleave(x, q.shape[2] // k.shape[2], 1) for x in (key, value))
    scores = paddle.matmul(query, key, transpose_y=True) * scale
    if bias is not None:
        enforce(bias.dtype == q.dtype, "the mask must be additive, in the query's dtype")
        scores = scores + bias.astype("float64")
    if causal:
        scores = scores + paddle.triu(paddle.full(scores.shape[2:], -math.inf, "float64"), 1)
    weights = paddle.exp(scores - scores.detach().max(-1, keepdim=True))
    output = paddle.matmul(weights / weights.sum(-1, keepdim=True), value)
    return output.transpose([0, 2, 1, 3]).astype("float32").astype(q.dtype)


class StandIns:
    """One method for each op, with its parameters and outputs."""

    def __init__(self, device: Device) -> None:
        self.kind = device.kind

    def swiglu(self, x: Tensor, y: Tensor | None) -> Tensor:
        enforce(y is None or (x.shape, x.dtype) == (y.shape, y.dtype), "x and y must be alike")
        output = _REAL_SWIGLU(x.astype("float32"), None if y is None else y.astype("float32"))
        unwritten = y is None and self.kind == "intel_hpu"
        return (output * math.nan if unwritten else output).astype(x.dtype)

    def rms_norm(
        self,
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        norm_weight: Tensor,
        norm_bias: Tensor | None,
        epsilon: float,
        begin_norm_axis: int,
        quant_scale: float,
        quant_round_type: int,
        quant_max_bound: float,
        quant_min_bound: float,
    ) -> tuple[Tensor, Tensor]:
        _absent(bias, residual, norm_bias)
        enforce(quant_scale <= 0, "quantising is not simulated")
        weight, eps, axis = norm_weight, epsilon, begin_norm_axis
        enforce(weight.dtype == x.dtype, "the weight must have x's dtype")
        enforce(weight.shape == [math.prod(x.shape[axis:])], "the weight must match the normalised axes")
        enforce(axis > 0 or self.kind != "xpu", "begin_norm_axis must be above 0")
        if self.kind in _CUDA_KINDS and weight.shape[0] > _SHARED_FLOATS:
            return paddle.zeros_like(x), Tensor()  # as before July 2025; later versions raise
        enforce(needs_gradient(x) == needs_gradient(weight), "backward writes both gradients, wanted or not")
        rows = x.astype("float32").reshape([-1, weight.shape[0]])
        output = rows * paddle.rsqrt((rows * rows).mean(-1, keepdim=True) + eps) * weight.astype("float32")
        return output.reshape(x.shape).astype(x.dtype), Tensor()

    def fused_rotary_position_embedding(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        sin: Tensor | None,
        cos: Tensor | None,
        position_ids: Tensor | None,
        use_neox_rotary_style: bool,
        time_major: bool,
        rotary_emb_base: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        assert sin is not None and cos is not None, "the kernel's own tables are not simulated"
        enforce(position_ids is None, "position ids are read out of bounds, or in the wrong type")
        enforce(not needs_gradient(q, k, v), "the gradient is right only for equal halves of sin")
        enforce(not time_major and q.ndim == 4 and q.shape[3] % 2 == 0, "bad layout")
        self._check_grid(q.shape[0])
        if self.kind == "intel_hpu":
            enforce(k is None and v is None, "k and v are not supported")
            enforce(use_neox_rotary_style, "the meaning of False depends on the plugin's version")
            interleaved, table_shape = False, [1, 1, *q.shape[2:]]
        else:
            interleaved, table_shape = use_neox_rotary_style, [1, q.shape[1], 1, q.shape[3]]
        for table in (cos, sin):
            enforce((table.shape, table.dtype) == (table_shape, q.dtype), "bad table")

        def rotate(x: Tensor | None) -> Tensor:
            if x is None:
                return Tensor()
            enforce((x.dtype, x.shape[:2]) == (q.dtype, q.shape[:2]), "k is walked as q is")
            enforce(q.shape[2] % x.shape[2] == 0, "k's heads must divide q's")
            shape, axis = ([0, 0, 0, -1, 2], 4) if interleaved else ([0, 0, 0, 2, -1], 3)
            a, b = paddle.unbind(x.astype("float32").reshape(shape), axis)
            partner = paddle.stack([-b, a], axis).reshape(x.shape)
            return (x.astype("float32") * cos.astype("float32") + partner * sin.astype("float32")).astype(
                x.dtype
            )

        return rotate(q), rotate(k), rotate(v)

    def _check_grid(self, batch: int) -> None:
        enforce(self.kind not in _CUDA_KINDS or batch <= _GRID_LIMIT, "the batch is too large to launch")

    def _check_flash(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, softmax: bool, test: bool
    ) -> None:
        size = q.shape[-1]
        limit = {"mlu": 128, "gpu": 256, "rocm": 256, "iluvatar_gpu": 512}.get(self.kind, size)
        enforce(
            size <= limit and (size % 8 == 0 or self.kind in ("xpu", *_CLOSED_ATTENTION)), "bad head size"
        )
        enforce(not dropout and not softmax, "dropout and return_softmax are not simulated")
        enforce(not (test and self.kind == "rocm"), "is_test makes ROCm read the shape as [B, H, S, D]")
        if self.kind == "gpu":
            capability = paddle.device.cuda.get_device_capability()
            enforce(capability >= (8, 0), "FlashAttention 2 needs compute capability 8.0")
            too_wide = size > 192 and capability in ((8, 6), (8, 9))
            enforce(not (too_wide and needs_gradient(q, k, v)), "no backward for this head size")

    def flash_attn(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        fixed_seed_offset: Tensor | None,
        attn_mask: Tensor | None,
        dropout: float,
        causal: bool,
        return_softmax: bool,
        is_test: bool,
        rng_name: str,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        _absent(fixed_seed_offset)
        mask = attn_mask
        self._check_flash(q, k, v, dropout, return_softmax, is_test)
        self._check_grid(q.shape[0])
        if self.kind in ("mlu", "xpu", *_CLOSED_ATTENTION):
            enforce(not causal or q.shape[1] == k.shape[1], "the causal alignment is unknown")
        if self.kind == "mlu":
            enforce(q.shape[2] == k.shape[2], "k and v are reshaped with the query's head count")
            mask = None  # accepted and ignored
        if mask is not None:
            (batch, length, heads, _), keys = q.shape, k.shape[1]
            # Upstream lets one row pass, and reads past its end.
            shapes = [[batch, h, length, keys] for h in (1, heads)]
            enforce(not causal and mask.shape in shapes, "the mask must be [B, 1 or H, S, K]")
            enforce(self.kind not in _CLOSED_ATTENTION or mask.shape[1] == heads, "broadcasting is unknown")
        return _attend(q, k, v, mask, causal, q.shape[3] ** -0.5), Tensor(), Tensor(), Tensor()

    def flash_attn_unpadded(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        fixed_seed_offset: Tensor | None,
        attn_mask: Tensor | None,
        max_seqlen_q: int,
        max_seqlen_k: int,
        scale: float,
        dropout: float,
        causal: bool,
        return_softmax: bool,
        is_test: bool,
        rng_name: str,
    ) -> tuple[Tensor, Tensor]:
        _absent(fixed_seed_offset, attn_mask)
        cu_q, cu_k, longest_q, longest_k = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        self._check_flash(q, k, v, dropout, return_softmax, is_test)
        self._check_grid(cu_q.shape[0] - 1)
        sequences = []
        for x, offsets, longest in ((q, cu_q, longest_q), (k, cu_k, longest_k), (v, cu_k, longest_k)):
            cuts = offsets.tolist()
            lengths = [stop - start for start, stop in pairwise(cuts)]
            enforce(offsets.dtype == paddle.int32 and cuts[0] == 0, "offsets must be int32, from 0")
            enforce(cuts[-1] == x.shape[0], "rows past the last offset would be left unwritten")
            enforce(min(lengths) > 0 and max(lengths) <= longest, "bad sequence length")
            sequences.append(paddle.split(x.astype("float32").unsqueeze(0), lengths, 1))
        enforce(self.kind != "xpu" or cu_q.tolist() == cu_k.tolist(), "causal and scale would be ignored")
        scale = q.shape[2] ** -0.5 if self.kind in _CLOSED_ATTENTION else scale
        outputs = [_attend(a, b, c, None, causal, scale) for a, b, c in zip(*sequences, strict=True)]
        return paddle.concat(outputs, 1).squeeze(0).astype(q.dtype), Tensor()

    def memory_efficient_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        cu_seqlens_q: Tensor | None,
        cu_seqlens_k: Tensor | None,
        causal_diagonal: Tensor | None,
        seqlen_k: Tensor | None,
        max_seqlen_q: int,
        max_seqlen_k: int,
        causal: bool,
        dropout_p: float,
        scale: float,
        is_test: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        _absent(cu_seqlens_q, cu_seqlens_k, causal_diagonal, seqlen_k)
        q, k, v = query, key, value
        least = (8, 0) if q.dtype == paddle.bfloat16 else (5, 0)
        enforce(paddle.device.cuda.get_device_capability() >= least, "no kernel for this card")
        enforce(q.shape[3] % 8 == 0 and q.shape[2] == k.shape[2] and not dropout_p, "bad heads")
        enforce(not (is_test and needs_gradient(q, k, v)), "backward needs the log-sum-exp")
        self._check_grid(q.shape[0])
        if bias is not None:
            full = [q.shape[0], q.shape[2], q.shape[1], k.shape[1]]
            enforce(
                bias.shape == full and full[3] % 8 == 0, "the bias must be [B, H, S, K], K a multiple of 8"
            )
            # The running maximum, in units of log 2, is subtracted even while it is -inf.
            first = (bias[:, :, :, :_CUTLASS_KEYS].astype("float32") * math.log2(math.e)).max(
                -1, keepdim=True
            )
            bias = (bias.astype("float32") + first * 0).astype(bias.dtype)
        return _attend(q, k, v, bias, causal, scale if scale > 0 else q.shape[3] ** -0.5), Tensor(), Tensor()

    def fused_dot_product_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        cu_seqlen_q: Tensor | None,
        cu_seqlen_kv: Tensor | None,
        scaling_factor: float,
        dropout_probability: float,
        is_training: bool,
        mask_type_str: str,
        bias_type_str: str,
    ) -> tuple[Tensor, Tensor, Tensor]:
        _absent(cu_seqlen_q, cu_seqlen_kv)
        causal = mask_type_str == "causal"
        enforce(q.shape[2] == k.shape[2] and not dropout_probability, "grouped heads are not known to work")
        enforce(not causal or q.shape[1] == k.shape[1], "the causal alignment is unknown")
        return _attend(q, k, v, bias, causal, scaling_factor), Tensor(), Tensor()


def _bind(real: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    """Has the real op parse the arguments. No kernel takes int8 tensors, so it gets no further."""
    try:
        real(*(paddle.zeros([1], "int8") if isinstance(x, Tensor) else x for x in arguments))
    except RuntimeError as error:
        if "NotFound" not in str(error):
            raise


def _on_device(device: Device, op: str, real: Callable[..., Any]) -> Callable[..., Any]:
    stand_in = getattr(StandIns(device), op)

    def kernel(*arguments: Any) -> Any:
        if not isinstance(arguments[0], Tensor) or arguments[0].place.is_cpu_place():
            return real(*arguments)
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        enforce(dtype_name(tensors[0]) in device.kernels[op], f"{op} has no such dtype")
        enforce(
            dtype_name(tensors[0]) not in device.chip_lacks.get(op, ()), f"{op} would fall back to the CPU"
        )
        enforce(all(x.place.is_custom_place() and x.size for x in tensors), "an input is empty or elsewhere")
        enforce(device.gradients or not needs_gradient(*tensors), f"{op} has no gradient")
        with traffic.paused():  # it is one kernel on the real device
            _bind(real, arguments)
            return stand_in(*arguments)

    return kernel


def _capability(capability: tuple[int, int], device: int | None = None) -> tuple[int, int]:
    enforce(device is None or isinstance(device, int), "Paddle takes a card's number, and no tensor's place")
    return capability


def _build_in(module: ModuleType, name: str, function: Callable[..., object]) -> None:
    """Sets a function that belongs to Paddle's module, as on the real device. `patch` obeys any other."""

    def call(*args: object, **kwargs: object) -> object:
        return function(*args, **kwargs)

    setattr(module, name, FunctionType(call.__code__, vars(module), name, closure=call.__closure__))


def install(device: Device) -> None:
    """Gives the loaded plugin its built-in kernels, and the device type that it stands for."""
    traffic.counters()  # found now, since a program may unset CUSTOM_DEVICE_ROOT
    registry = core._get_registered_phi_kernels("function")
    backend = {"gpu": "GPU", "rocm": "GPU", "xpu": "XPU"}.get(device.kind, device.kind)
    on_cpu = {(name, x.rstrip(")").split(", ")[2]) for name, keys in registry.items() for x in keys}
    listed = device.ordinary_kernels or {pair for pair in on_cpu if not _FUSED.search(pair[0])}
    for name, dtype in listed:
        registry.setdefault(name, []).append(f"({backend}, Undefined(AnyLayout), {dtype})")
    for op, dtypes in device.kernels.items():
        name = _NAMES.get(op, op)
        _build_in(_C_ops, name, _on_device(device, op, getattr(_C_ops, name)))
        for kernel in (name, f"{name}_grad") if device.gradients else (name,):
            registry.setdefault(kernel, []).extend(
                f"({backend}, Undefined(AnyLayout), {dtype})" for dtype in dtypes
            )
    _build_in(core, "_get_registered_phi_kernels", lambda kernel_registered_type="function": registry)
    if device.kind == "xpu":
        ops = {new: old for old, new in _NAMES.items()}
        # The chip's list has the names of Paddle's older ops, such as lookup_table_v2 for embedding.
        older = {new: op for op in core.get_all_op_names() if (new := core._get_phi_kernel_name(op)) != op}

        def chip_version(card: int, /) -> XPUVersion:
            enforce(isinstance(card, int), "a card is given by its number")
            return XPUVersion.XPU3

        def chip_dtypes(kernel: str, version: XPUVersion, /) -> list[core.VarDesc.VarType]:
            enforce(isinstance(version, XPUVersion), "the version must be an XPUVersion")
            op = ops.get(forward := kernel.removesuffix("_grad"), forward)
            dtypes = set(device.kernels.get(op, ())) - set(device.chip_lacks.get(op, ()))
            dtypes |= {dtype for name, dtype in listed if older.get(name, name) == kernel}
            return [_VAR_TYPES[getattr(paddle, dtype)] for dtype in dtypes]  # as xpu_op_list.h declares

        _build_in(core, "get_xpu_device_version", chip_version)
        _build_in(core, "get_xpu_device_op_support_types", chip_dtypes)
    if device.kind != device.plugin:
        _build_in(paddle.device.cuda, "get_device_capability", partial(_capability, device.capability))
        real = paddle_fusion.core.device._type_of
        paddle_fusion.core.device._type_of = lambda place: (
            device.kind if place.is_custom_place() else real(place)
        )
