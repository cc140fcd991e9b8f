"""Test cases and references for the operators behind `nn.FusedLinear`.

A case names its tensors `weight_0`, `bias_0`, `weight_1`, ...
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..framework import F, Tensor, as_parameter, paddle, pf
from ..inputs import normal
from ..numerics import Array, Result, Round, round_to, sum_to
from ..spec import Case, Input, Operator, Prepared, Random, case
from .activation import bias_act_formula, gated_formula
from .norm import norm_formula, plain_rms_norm

_PACKED_DTYPES = ("float32", "bfloat16", "float16", "int8")


def _weights_and_biases(parts: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    indices = range(sum(name.startswith("weight_") for name in parts))
    return [parts[f"weight_{i}"] for i in indices], [parts.get(f"bias_{i}") for i in indices]


def _as_stored(weight: Array, weight_dtype: str | None) -> Array:
    """The values that a format keeps. int8 has one float32 scale a column: its largest magnitude / 127."""
    if weight_dtype is None:
        return weight
    if weight_dtype == "int8":
        scales = round_to(np.abs(weight).max(0) / 127, "float32")
        return np.rint(weight / np.where(scales == 0, 1, scales)) * scales
    return round_to(weight, weight_dtype).astype(weight.dtype)


def _linear_formula(
    r: Round,
    x: Array,
    residual: Array = None,
    weight_dtype: str | None = None,
    activation: str | None = None,
    **parts: Array,
) -> Result:
    weights, biases = _weights_and_biases(parts)
    widths = [weight.shape[1] for weight in weights]
    weight = r(np.concatenate([_as_stored(weight, weight_dtype) for weight in weights], 1))
    bias = np.concatenate(
        [np.zeros(n, x.dtype) if b is None else b for b, n in zip(biases, widths, strict=True)]
    )
    y, undo_activation = r(r(x @ weight) + bias), None
    if activation in ("swiglu", "geglu"):
        (y,), undo_activation = gated_formula("silu" if activation == "swiglu" else "gelu_tanh", r, y)
    elif activation is not None:
        (y,), undo_activation = bias_act_formula(r, y, None, activation)

    def backward(dy: Array) -> dict[str, Array]:
        dproduct = undo_activation(dy)["x"] if undo_activation else dy
        gradients = {"x": dproduct @ weight.T, "residual": dy}
        row_axes = range(x.ndim - 1)
        for i, dpart in enumerate(np.split(dproduct, np.cumsum(widths)[:-1], -1)):
            gradients[f"weight_{i}"] = np.tensordot(x, dpart, (row_axes, row_axes))
            gradients[f"bias_{i}"] = sum_to(dpart, dpart.shape[-1:])
        return gradients

    return (y if residual is None else r(y + residual),), backward


def _normed_linear_formula(
    r: Round,
    x: Array,
    norm_weight: Array,
    norm_bias: Array = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    **linear: Any,
) -> Result:
    """LayerNorm if there is a `norm_bias`, and else RMSNorm."""
    centred = norm_bias is not None
    (normed,), undo_norm = norm_formula(
        centred, r, x, weight=norm_weight, bias=norm_bias, eps=eps, weight_offset=weight_offset
    )
    outputs, undo_linear = _linear_formula(r, normed, **linear)

    def backward(dy: Array) -> dict[str, Array]:
        gradients = undo_linear(dy)
        of_norm = undo_norm(r(gradients["x"]))
        return gradients | {
            "x": of_norm["x"],
            "norm_weight": of_norm["weight"],
            "norm_bias": of_norm.get("bias"),
        }

    return outputs, backward


def _mlp_formula(
    r: Round, x: Array, down: Array, down_bias: Array = None, residual: Array = None, **first: Any
) -> Result:
    formula = _normed_linear_formula if "norm_weight" in first else _linear_formula
    (hidden,), undo_first = formula(r, x, **first)
    outputs, undo_second = _linear_formula(
        r, hidden, residual, first["weight_dtype"], weight_0=down, bias_0=down_bias
    )

    def backward(dy: Array) -> dict[str, Array]:
        second = undo_second(dy)
        return undo_first(r(second["x"])) | {
            "down": second["weight_0"],
            "down_bias": second["bias_0"],
            "residual": dy,
        }

    return outputs, backward


def _layer(weight_dtype: str | None = None, activation: str | None = None, **parts: Tensor) -> Any:
    return pf.nn.FusedLinear(*_weights_and_biases(parts), weight_dtype=weight_dtype, activation=activation)


def _prepare_matmul(x: Tensor, weight_dtype: str | None = None, **parts: Tensor) -> Prepared:
    """`linear` serves a layer unless a gradient is needed, so one is asked for even where none is wanted."""
    layer = _layer(weight_dtype, **parts)
    if not all(tensor.stop_gradient for tensor in (x, *parts.values())):
        return Prepared(partial(layer, x))
    x = x.detach()
    x.stop_gradient = False
    return Prepared(lambda: layer(x).detach())


def _prepare(
    x: Tensor,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    down: Tensor | None = None,
    down_bias: Tensor | None = None,
    weight_offset: float = 0.0,
    **layer: Any,
) -> Prepared:
    norm = None
    if norm_weight is not None:
        rms = partial(pf.nn.RMSNorm, weight_offset=weight_offset)
        norm = (rms if norm_bias is None else paddle.nn.LayerNorm)(x.shape[-1], eps)
        norm.weight = as_parameter(norm_weight)
        if norm_bias is not None:
            norm.bias = as_parameter(norm_bias)
    then = None if down is None else _layer(layer["weight_dtype"], weight_0=down, bias_0=down_bias)
    return Prepared(partial(_layer(**layer), x, residual, norm, then))


def _plain(
    x: Tensor,
    norm_weight: Tensor | None = None,
    down: Tensor | None = None,
    residual: Tensor | None = None,
    weight_dtype: str | None = None,  # plain Paddle keeps the weights as they are
    activation: str | None = None,
    **parts: Tensor,
) -> Tensor:
    x = x if norm_weight is None else plain_rms_norm(x, norm_weight)
    outputs = [F.linear(x, weight, bias) for weight, bias in zip(*_weights_and_biases(parts), strict=True)]
    if activation == "swiglu":
        gate, up = outputs
        y = F.silu(gate) * up
    else:
        (y,) = outputs
    y = y if down is None else F.linear(y, down)
    return y if residual is None else y + residual


def _parameter(*shape: int, **options: Any) -> Input:
    return normal(*shape, **options)._replace(parameter=True)


def _int8_weight(in_features: int, width: int) -> Input:
    """No value lies halfway between two levels, where float32 and float64 might round apart."""

    def draw(random: Random) -> Array:
        shape = (in_features, width)
        levels = random.integers(-126, 127, shape) + random.uniform(-0.4, 0.4, shape)
        levels[random.integers(0, in_features, width), np.arange(width)] = random.choice([-127, 127], width)
        return levels * random.uniform(0.5, 2, width) / (127 * in_features**0.5)

    return Input(draw, "float32", parameter=True)


def linear_case(
    operator: str,
    label: str,
    shape: tuple[int, ...],
    widths: tuple[int, ...],
    weight_dtype: str | None = None,
    *,
    biases: tuple[int, ...] = (),
    add_residual: bool = False,
    **rest: object,
) -> Case:
    """An x of this shape through parts of these widths. `biases` lists the parts that have one."""
    in_features, shared = shape[-1], weight_dtype is None
    arguments: dict[str, Any] = {"x": normal(*shape), "weight_dtype": weight_dtype}
    for i, width in enumerate(widths):
        if weight_dtype == "int8":
            arguments[f"weight_{i}"] = _int8_weight(in_features, width)
        else:
            arguments[f"weight_{i}"] = _parameter(
                in_features, width, spread=in_features**-0.5, trainable=shared
            )
        if i in biases:
            arguments[f"bias_{i}"] = _parameter(width, trainable=shared)
    if add_residual:
        out_features = sum(widths) // (2 if rest.get("activation") == "swiglu" else 1)
        arguments["residual"] = normal(*shape[:-1], out_features)
    if operator == "normed_linear":
        arguments["norm_weight"] = _parameter(in_features, mean=1.0, spread=0.3)
    return case(operator, label, **arguments | rest)


def _matmul_cases() -> Iterator[Case]:
    matmul = partial(linear_case, "matmul")
    yield matmul("model", (2, 8, 64), (96,), biases=(0,))
    yield matmul("width-17", (3, 5, 17), (17,))
    yield matmul("rank-1", (33,), (7,), biases=(0,))
    yield matmul("many-rows", (531, 270), (199,), biases=(0,))
    yield matmul("parts", (5, 20), (18, 1, 33), biases=(0, 2))
    yield matmul("float32-weight", (4, 20), (9,), weight_0=_parameter(20, 9, dtype="float32"))
    yield matmul("frozen-weight", (4, 20), (9,), biases=(0,), weight_0=_parameter(20, 9, trainable=False))
    yield matmul("frozen-x", (4, 20), (9,), x=normal(4, 20, trainable=False))
    yield matmul("no-rows", (0, 8), (6,), biases=(0,))
    for weight_dtype in _PACKED_DTYPES:
        yield matmul(f"packed-{weight_dtype}", (7, 37), (50,), weight_dtype, biases=(0,))


def _linear_cases() -> Iterator[Case]:
    linear = partial(linear_case, "linear")
    yield linear("model", (2, 8, 64), (96,), biases=(0,), add_residual=True)
    yield linear("width-17", (3, 5, 17), (17,))
    yield linear("width-1", (4, 1), (1,), biases=(0,))
    yield linear("rank-1", (33,), (7,), add_residual=True)
    for name in ("gelu", "gelu_tanh", "quick_gelu", "silu", "relu"):
        yield linear(name, (3, 20), (19, 18), biases=(1,), activation=name, add_residual=True)
    for weight_dtype in (None, *_PACKED_DTYPES):
        kind = f"packed-{weight_dtype}" if weight_dtype else "shared"
        stored = partial(linear, weight_dtype=weight_dtype)
        yield stored(f"{kind}-one-row", (1, 1, 257), (130,), biases=(0,), add_residual=True)
        yield stored(f"{kind}-parts", (2, 3, 40), (48, 17, 1), biases=(0, 2))
        yield stored(
            f"{kind}-swiglu", (13, 35), (33, 33), biases=(1,), activation="swiglu", add_residual=True
        )
        yield stored(f"{kind}-geglu", (13, 35), (42,), biases=(0,), activation="geglu")
        yield stored(f"{kind}-merged-swiglu", (2, 24), (42,), biases=(0,), activation="swiglu")
        yield stored(f"many-rows-{kind}", (531, 270), (199,), biases=(0,), activation="silu")
        yield stored(f"no-rows-{kind}", (0, 8), (6, 3), biases=(0,))
    for weight_dtype in ("bfloat16", "float16"):
        wide = _parameter(40, 21, dtype="float32", trainable=False)
        yield linear(f"float32-weight-as-{weight_dtype}", (4, 40), (21,), weight_dtype, weight_0=wide)
    yield linear("float32-residual", (4, 20), (9,), residual=normal(4, 9, dtype="float32"))
    yield linear("no-rows", (0, 8), (6,), add_residual=True)
    yield linear("no-rows-swiglu", (0, 8), (6, 6), activation="swiglu")


def _normed_linear_cases() -> Iterator[Case]:
    normed = partial(linear_case, "normed_linear")
    yield normed("model", (2, 8, 64), (96, 96), activation="swiglu")
    yield normed("gemma", (3, 35), (20, 20), activation="geglu", weight_offset=1.0)
    yield normed("width-17", (3, 5, 17), (17,), biases=(0,), add_residual=True, eps=0.1)
    yield normed("many-rows", (531, 72), (50, 19), "bfloat16", activation="gelu_tanh")
    yield normed("float32-norm", (4, 40), (9,), norm_weight=_parameter(40, mean=1.0, dtype="float32"))
    yield normed("squares-beyond-float16", (3, 64), (9,), x=normal(3, 64, spread=1000))
    yield normed("layer-norm", (5, 37), (20, 9), biases=(1,), norm_bias=_parameter(37))
    yield normed("no-rows", (0, 8), (6,))
    for weight_dtype in _PACKED_DTYPES:
        yield normed(
            f"packed-{weight_dtype}-one-row", (1, 1, 130), (64, 17, 17), weight_dtype, biases=(0, 1, 2)
        )
        yield normed(f"packed-{weight_dtype}-swiglu", (9, 35), (66,), weight_dtype, activation="swiglu")


def _mlp_cases() -> Iterator[Case]:
    mlp, norm = partial(linear_case, "mlp"), _parameter(40, mean=1.0, spread=0.3)
    down, frozen = _parameter(33, 40, spread=0.2), _parameter(33, 40, spread=0.2, trainable=False)
    yield mlp(
        "model",
        (2, 8, 40),
        (33, 33),
        activation="swiglu",
        down=down,
        norm_weight=norm,
        residual=normal(2, 8, 40),
    )
    yield mlp("parts", (3, 17), (20, 13), biases=(0,), activation="gelu", down=down, down_bias=_parameter(40))
    yield mlp(
        "packed-layer-norm",
        (9, 40),
        (33,),
        "bfloat16",
        down=frozen,
        norm_weight=norm,
        norm_bias=_parameter(40),
    )
    yield mlp("no-rows", (0, 8), (33,), down=down)


OPERATORS = [
    Operator("matmul", _linear_formula, _plain, _prepare_matmul),
    Operator("linear", _linear_formula, _plain, _prepare),
    Operator("normed_linear", _normed_linear_formula, _plain, _prepare),
    Operator("mlp", _mlp_formula, _plain, _prepare),
]
CASES = [*_matmul_cases(), *_linear_cases(), *_normed_linear_cases(), *_mlp_cases()]
BENCHMARKS = [
    linear_case("matmul", "1024x768x3072", (1024, 768), (3072,), biases=(0,)),
    linear_case("linear", "1024x768x3072", (1024, 768), (3072,), biases=(0,), add_residual=True),
    linear_case("linear", "1x1536x8960", (1, 1536), (8960,)),
    linear_case("linear", "1x1536x8960-bfloat16-weights", (1, 1536), (8960,), "bfloat16"),
    linear_case("linear", "1x1536x8960-int8-weights", (1, 1536), (8960,), "int8"),
    linear_case("normed_linear", "swiglu-1x1024x3072", (1, 1024), (3072, 3072), activation="swiglu"),
    linear_case(
        "mlp",
        "swiglu-1x1024x3072",
        (1, 1024),
        (3072, 3072),
        activation="swiglu",
        norm_weight=_parameter(1024),
        down=_parameter(3072, 1024, spread=0.02),
    ),
]
