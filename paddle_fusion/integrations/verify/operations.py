"""The allow-list of tensor operations for tracing, and the symbolic formula that each produces.

None of them special-cases a token position, batch size or length. Each entry covers both the Tensor method
and the function of that name in `paddle` or `paddle.nn.functional`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core.tensors import FLOAT_DTYPES
from paddle_fusion.integrations.verify import formula as f
from paddle_fusion.integrations.verify.formula import Formula, applied
from paddle_fusion.integrations.verify.symbols import HELD, KEYS, QUERIES, Length, NotPlain, Raised, Traced

WEAKEST_FILL = -6e4  # about float16's lowest. Large scores can overcome a weaker mask, such as -1e4.
_MOST_TERMS = 40
_UPSCALE = "upscale_in_train"  # dropout's default mode. The other scales by 1 - p outside training.
_FLOATS = {getattr(paddle, name): name for name in FLOAT_DTYPES}

Operation = Callable[..., Any]


def run(function: Operation, *args: object, **kwargs: object) -> tuple[Any, Any]:
    """The function's results in both runs."""

    def concrete(x: object, index: int) -> object:
        if isinstance(x, list | tuple):
            return (list if isinstance(x, list) else tuple)(concrete(member, index) for member in x)
        if isinstance(x, Length) and x.is_difference:
            raise NotPlain("it computes with a length")
        return x.runs[index] if isinstance(x, Traced) else x.at(index) if isinstance(x, Length) else x

    calls = [(concrete(args, i), {name: concrete(x, i) for name, x in kwargs.items()}) for i in range(2)]
    try:
        first, second = (function(*given, **named) for given, named in calls)  # type: ignore[misc]
    except Exception as error:
        raise Raised(error) from error
    return first, second


def _result(runs: tuple[Tensor, Tensor], formula: Formula | None, dtype: paddle.dtype) -> Traced:
    if runs[0].ndim != runs[1].ndim:
        raise NotPlain("its result's rank depends on a length")
    if formula is not None and len(formula.terms) > _MOST_TERMS:
        raise NotPlain("it adds up more terms than any fused implementation")
    if formula is None:
        _require_no_fixed_edge(runs)
    return Traced(runs, formula, paddle.bool if runs[0].dtype == paddle.bool else dtype)


def _require_no_fixed_edge(runs: tuple[Tensor, Tensor]) -> None:
    """Of a constant. An edge on an axis of fixed size could be moved to a position that no probe reaches."""
    for values in map(Tensor.numpy, runs):
        for axis, (m, n) in enumerate(zip(runs[0].shape, runs[1].shape, strict=True)):
            if m == n > 1 and (values != values.take([0], axis)).any():
                raise NotPlain("it builds a mask that varies along an axis of fixed size")


def _require_static(*values: object) -> None:
    for x in paddle.utils.flatten(list(values)):
        if isinstance(x, Length | Traced):
            raise NotPlain(f"it uses a {'length' if isinstance(x, Length) else 'tensor'} as a setting")


def _computed(x: object) -> Formula:
    if not isinstance(x, Traced) or x.formula is None:
        raise NotPlain("it computes with a constant tensor")
    return x.formula


def _is_last_axis(x: Traced, axis: object) -> bool:
    return paddle.utils.flatten([axis]) in ([-1], [len(x.shape) - 1])


# Layout


def _rearranged(name: str, x: Traced, *args: object, **kwargs: object) -> Traced:
    """Only sizes may be lengths."""
    if name not in ("reshape", "view", "expand", "broadcast_to"):
        _require_static(args, kwargs)
    if any(isinstance(value, Traced | str | paddle.dtype) for value in paddle.utils.flatten([args, kwargs])):
        raise NotPlain("it uses a tensor or a dtype as a shape")
    return _result(run(getattr(Tensor, name), x, *args, **kwargs), x.formula, x.dtype)


def _squeezed(x: Traced, axis: object = None) -> Traced:
    axes = range(len(x.shape)) if axis is None else paddle.utils.flatten([axis])
    _require_static([x.shape[index] for index in axes if -len(x.shape) <= index < len(x.shape)])
    return _rearranged("squeeze", x, axis)


def _divided(name: str, x: Traced, *args: object, **kwargs: object) -> list[Traced]:
    _require_static(args, kwargs)
    first, second = run(getattr(Tensor, name), x, *args, **kwargs)
    parts = [_result(runs, x.formula, x.dtype) for runs in zip(first, second, strict=False)]
    if len(first) != len(second) or any(part.lengths != x.lengths for part in parts):
        raise NotPlain("it splits along a length")
    return parts


def _joined(name: str, x: list[Traced], *args: object, **kwargs: object) -> Traced:
    _require_static(args, kwargs)
    is_constant = all(part.formula is None for part in x)
    formula = None if is_constant else reduce(operator.or_, map(_computed, x))
    return _result(run(getattr(paddle, name), list(x), *args, **kwargs), formula, x[0].dtype)


def sliced(x: Traced, index: object) -> Traced:
    entries = list(index) if isinstance(index, tuple) else [index]
    indexed = sum(entry is not None and entry is not ... for entry in entries)
    sizes = iter(x.shape)
    kept: list[tuple[int | Length, object]] = []
    for entry in entries:
        if entry is ...:
            kept += [(next(sizes), slice(None)) for _ in range(len(x.shape) - indexed)]
        elif entry is not None:
            kept.append((next(sizes, 0), entry))
    for axis, (size, entry) in enumerate(kept):
        if not isinstance(entry, slice | int):
            raise NotPlain("it indexes by a tensor, a list or a length")
        bounds = (entry.start, entry.stop, entry.step) if isinstance(entry, slice) else (entry,)
        # All of the axis. A mask may be wider than its keys, and forms cut it there too.
        if isinstance(size, Length) and _is_up_to(size, bounds) and (x.formula != f.MASK or axis == 3):
            return sliced(x, tuple(slice(None) if e is entry else e for e in entries))
        if bounds != (None,) * 3 and any(isinstance(value, Length | Traced) for value in (size, *bounds)):
            raise NotPlain("it slices by a length, or along one")
    if len(kept) == len(entries) - entries.count(...) and all(entry == slice(None) for _, entry in kept):
        return x
    return _result(run(lambda y: y[index], x), x.formula, x.dtype)


def _is_up_to(size: Length, bounds: tuple[object, ...]) -> bool:
    start, stop, step = (*bounds, None, None)[:3]
    return start is step is None and isinstance(stop, Length) and stop.multiples == size.multiples


def dtype_named(dtype: object) -> paddle.dtype:
    dtype = dtype.dtype if isinstance(dtype, Traced) else dtype
    found = getattr(paddle, dtype, None) if isinstance(dtype, str) else dtype
    if found not in (*_FLOATS, paddle.bool):
        raise NotPlain(f"it casts to {dtype}")
    return found


def _cast(x: Traced, dtype: object) -> Traced:
    if (dtype := dtype_named(dtype)) == paddle.bool and x.formula is not None:
        raise NotPlain("it casts to bool")
    runs = run(Tensor.astype, x, "bool" if dtype == paddle.bool else "float32")
    return Traced(runs, x.formula, dtype)


# Arithmetic


def _is_number(x: object) -> bool:
    return isinstance(x, int | float | np.number)


def _promoted(*values: object) -> paddle.dtype:
    dtypes = {x.dtype for x in values if isinstance(x, Traced)} - {paddle.bool} or {paddle.float32}
    return (
        dtypes.pop() if len(dtypes) == 1 else paddle.float64 if paddle.float64 in dtypes else paddle.float32
    )


def _is_constant(*values: object) -> bool:
    return all(_is_number(x) or (isinstance(x, Traced) and x.formula is None) for x in values)


def _only_hides(mask: Traced) -> bool:
    return all(((x == 0) | (x <= WEAKEST_FILL)).all() for x in map(Tensor.numpy, mask.runs))


def _term(x: object) -> Formula | None:
    """What adding `x` adds. None for nothing."""
    if _is_number(x):
        return f.CONSTANT if x else None
    if isinstance(x, Traced) and x.formula is None:
        if not _only_hides(x):
            raise NotPlain("it adds a bias that it has built")
        return f.CAUSAL
    return _computed(x)


def _factor(x: object) -> Formula:
    if _is_number(x) and x and math.isfinite(x):  # type: ignore[arg-type]
        return f.CONSTANT if x == 1 else f.SCALE
    return _computed(x)


def _sum(x: object, y: object) -> Formula:
    return reduce(operator.add, [term for term in map(_term, (x, y)) if term is not None])


def _quotient(x: object, y: object) -> Formula:
    return _factor(x) * (_factor(y) if _is_number(y) else applied("inverse", _computed(y)))


def _power(x: object, y: object) -> Formula:
    base = _computed(x)
    powers = {1: base, 2: base * base, 3: base * base * base, 0.5: applied("sqrt", base), -0.5: f.rsqrt(base)}
    if not _is_number(y) or y not in powers:
        raise NotPlain("it raises to a power that no fused implementation has")
    return powers[y]  # type: ignore[index]


def _binary(function: Operation, formula: Callable[..., Formula] | None, x: object, y: object) -> Traced:
    if isinstance(x, Length) or isinstance(y, Length):
        raise NotPlain("it computes with a length")
    if not _is_constant(x, y) and formula is None:
        raise NotPlain("it compares a tensor's values")
    found = None if _is_constant(x, y) or formula is None else formula(x, y)
    return _result(run(function, x, y), found, _promoted(x, y))


def _elementwise(formula: Callable[[Formula], Formula], x: Traced, *args: object, **kwargs: object) -> Traced:
    """Settings such as GELU's `approximate` are for the probes to find."""
    _require_static(args, kwargs)
    return _result(x.runs, formula(_computed(x)), x.dtype)


def _activated(name: str, x: Traced, inplace: bool = False) -> Traced:
    """The trace misses a write. Probes show one to a projection's output, whose signs are mixed."""
    if inplace and not _computed(x).is_one_call:
        raise NotPlain(f"it applies {name} in place")
    return _elementwise(_named(name), x, inplace)


def _trigonometric(x: Formula) -> Formula:
    """A factor on the angles may be too near 1 for a probe, and still matter at a far position."""
    return f.TABLE if x == f.ANGLES and not x.is_scaled else applied("sin", x)


def _reduced(
    formula: Callable[[Formula], Formula],
    x: Traced,
    axis: object = None,
    keepdim: bool = False,
) -> Traced:
    if not _is_last_axis(x, axis) or isinstance(x.shape[-1], Length):
        raise NotPlain("it reduces over other axes than the channels")
    return _result(run(Tensor.mean, x, -1, keepdim), formula(_computed(x)), x.dtype)


def _variance(x: Traced, axis: object = None, unbiased: bool = True, keepdim: bool = False) -> Traced:
    return _reduced(lambda y: applied("mean", f.centred(y) * f.centred(y)), x, axis, keepdim)


def _matmul(x: Traced, y: Traced, transpose_x: bool = False, transpose_y: bool = False) -> Traced:
    formula = applied("matmul", _computed(x), _computed(y))
    return _result(run(paddle.matmul, x, y, transpose_x, transpose_y), formula, _promoted(x, y))


def _einsum(equation: str, x: Traced, y: Traced) -> Traced:
    formula = applied("matmul", _computed(x), _computed(y))
    return _result(run(paddle.einsum, equation, x, y), formula, _promoted(x, y))


def _softmax(x: Traced, axis: int = -1, dtype: object = None, name: None = None) -> Traced:
    if not _is_last_axis(x, axis):
        raise NotPlain("its softmax is not over the keys")
    if (f.CAUSAL.terms <= _computed(x).terms) and not _only_hides(x):  # traced scores are otherwise 0
        raise NotPlain("its causal mask is too weak to hide a key")
    return _result(x.runs, applied("softmax", _computed(x)), x.dtype if dtype is None else dtype_named(dtype))


def _dropout(
    x: Traced, p: float = 0.5, axis: object = None, training: bool = True, mode: str = _UPSCALE, **_: object
) -> Traced:
    if not _is_number(p) or (p and training):
        raise NotPlain("it drops values at random")
    return OPERATIONS["multiply"](x, 1 - p) if p and mode != _UPSCALE else x


def _swiglu(x: Traced, y: Traced | None = None) -> Traced:
    gate, up = _divided("chunk", x, 2, -1) if y is None else (x, y)
    return OPERATIONS["multiply"](OPERATIONS["silu"](gate), up)


def _affine(x: Traced, formula: Formula, weight: Traced | None, bias: Traced | None = None) -> Traced:
    formula = formula if weight is None else formula * _computed(weight)
    return _result(x.runs, formula if bias is None else formula + _computed(bias), x.dtype)


def _layer_norm(
    x: Traced,
    normalized_shape: object,
    weight: Traced | None = None,
    bias: Traced | None = None,
    epsilon: float = 0,
) -> Traced:
    _require_static(normalized_shape, epsilon)
    if len(paddle.utils.flatten([normalized_shape])) != 1:
        raise NotPlain("it reduces over other axes than the channels")
    return _affine(x, f.normalised(f.centred(_computed(x))), weight, bias)


def _rms_norm(x: Traced, weight: Traced | None = None, eps: float = 0, *, weight_offset: float = 0) -> Traced:
    _require_static(eps, weight_offset)
    return _affine(x, f.normalised(_computed(x)), weight and OPERATIONS["add"](weight, weight_offset))


def _attention(
    query: Traced,
    key: Traced,
    value: Traced,
    attn_mask: Traced | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
    **options: object,
) -> Traced:
    _require_static(is_causal, options)
    if attn_mask is not None and attn_mask.dtype == paddle.bool:
        attn_mask = _where(attn_mask, 0.0, WEAKEST_FILL)
    mask = None if attn_mask is None else _term(attn_mask)
    terms = [applied("matmul", _computed(query), _computed(key)), mask, f.CAUSAL if is_causal else None]
    scores = reduce(operator.add, filter(None, terms))
    formula = applied("matmul", applied("softmax", scores), _computed(value))
    return _dropout(_result(query.runs, formula, query.dtype), dropout_p, training=training)


# Masks that the code builds. Their only edge is the causal diagonal.


def _full(shape: list[object], fill_value: float, dtype: object = None) -> Traced:
    _require_static(fill_value)
    if any(isinstance(size, Traced) for size in shape):
        raise NotPlain("it uses a tensor as a shape")
    return _cast(
        Traced(run(paddle.full, shape, fill_value, "float32"), None, paddle.float32), dtype or "float32"
    )


def _full_like(x: Traced, fill_value: float, dtype: object = None) -> Traced:
    return _full(list(x.shape), fill_value, dtype or x.dtype)


def _triangle(name: str, x: Traced, diagonal: int | Length = 0) -> Traced:
    offset = Length.of(diagonal)
    if x.formula is not None or offset.plus(offset.multiples.get((1, 1), 0), -1).multiples not in (
        {},
        {HELD: 1},
    ):
        raise NotPlain("it cuts a triangle that is not the causal one")
    sizes = list(zip(*(y.shape[-2:] for y in x.runs), strict=True))
    if offset.multiples.get((1, 1), 0) != (name == "triu") or not set(sizes) <= {QUERIES, KEYS}:
        raise NotPlain("it cuts a triangle that is not the causal one")
    first, second = (getattr(paddle, name)(x.runs[i].astype("float32"), offset.at(i)) for i in range(2))
    return _cast(Traced((first, second), None, x.dtype), x.dtype)


def _where(condition: Traced, x: object, y: object) -> Traced:
    """To put a very low score in some places is to add a mask."""
    if not _is_constant(condition):
        raise NotPlain("it selects by a tensor's values")
    if _is_constant(x, y):
        pick = partial(run, lambda c, *values: paddle.where(c, *(v + paddle.zeros(c.shape) for v in values)))
        return _result(pick(condition, x, y), None, _promoted(x, y))
    low, scores = (x, y) if _is_constant(x) else (y, x)
    if not _is_constant(low) or any(
        np.max(np.asarray(value)) > WEAKEST_FILL for value in run(lambda v: v, low)
    ):
        raise NotPlain("it overwrites values")
    return OPERATIONS["add"](scores, _where(condition, low, 0.0))


def _inverted(x: Traced) -> Traced:
    return _binary(operator.eq, None, _cast(x, "float32"), 0)


def _named(function: str) -> Callable[[Formula], Formula]:
    return partial(applied, function)


_LAYOUT = ("reshape", "view", "expand", "broadcast_to", "transpose", "permute", "swapaxes", "flatten")
_LAYOUT += ("unsqueeze", "tile", "repeat_interleave", "contiguous", "clone", "neg")  # type: ignore[assignment]

OPERATIONS: dict[str, Operation] = {
    **{name: partial(_rearranged, name) for name in _LAYOUT},
    **{name: partial(_divided, name) for name in ("split", "chunk", "unbind")},
    **{name: partial(_joined, name) for name in ("concat", "cat", "stack")},
    **dict.fromkeys(("astype", "cast", "to", "type_as"), _cast),
    "squeeze": _squeezed,
    "scale": lambda x, scale=1.0: OPERATIONS["multiply"](x, scale),
    "float": partial(_cast, dtype="float32"),
    "bool": partial(_cast, dtype="bool"),
    "add": partial(_binary, operator.add, _sum),
    "subtract": partial(_binary, operator.sub, _sum),
    "multiply": partial(_binary, operator.mul, lambda x, y: _factor(x) * _factor(y)),
    "divide": partial(_binary, operator.truediv, _quotient),
    "pow": partial(_binary, operator.pow, _power),
    "equal": partial(_binary, operator.eq, None),
    "not_equal": partial(_binary, operator.ne, None),
    "square": partial(_elementwise, lambda x: x * x),
    "rsqrt": partial(_elementwise, f.rsqrt),
    "reciprocal": partial(_elementwise, _named("inverse")),
    **{x: partial(_elementwise, _named(x)) for x in ("sqrt", "sigmoid", "tanh", "erf", "gelu")},
    **dict.fromkeys(("silu", "swish"), partial(_activated, "silu")),
    "relu": partial(_activated, "relu"),
    **dict.fromkeys(("cos", "sin"), partial(_elementwise, _trigonometric)),
    **dict.fromkeys(("mean", "sum"), partial(_reduced, _named("mean"))),
    "var": _variance,
    **dict.fromkeys(("matmul", "bmm"), _matmul),
    "einsum": _einsum,
    "softmax": _softmax,
    "dropout": _dropout,
    "swiglu": _swiglu,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "scaled_dot_product_attention": _attention,
    "full": _full,
    "ones": lambda shape, dtype=None: _full(shape, 1.0, dtype),
    "zeros": lambda shape, dtype=None: _full(shape, 0.0, dtype),
    "full_like": _full_like,
    "ones_like": lambda x, dtype=None: _full_like(x, 1.0, dtype),
    "zeros_like": lambda x, dtype=None: _full_like(x, 0.0, dtype),
    **{name: partial(_triangle, name) for name in ("triu", "tril")},
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, value, x),
    "logical_not": _inverted,
}
