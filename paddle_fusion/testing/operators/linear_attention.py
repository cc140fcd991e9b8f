"""Test cases and token-by-token references for `causal_conv1d`, `gated_delta_rule` and `gated_rms_norm`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ..framework import F, Tensor, paddle
from ..inputs import fixed, normal, weight
from ..numerics import Array, Result, Round
from ..spec import Case, Input, Operator, case
from .norm import norm_formula, plain_rms_norm

Argument = Input | float | str | None
_PACKED = fixed([0, 1, 1, 3, 70, 75], "int32")  # of 80 tokens: a short one, an empty one, and padding


def _tokens(x: Array, cu_seqlens: Array) -> list[tuple[int, tuple[int, int]]]:
    """In order, each token's sequence and its index in `x`."""
    if cu_seqlens is None:
        return [(b, (b, t)) for b in range(x.shape[0]) for t in range(x.shape[1])]
    return [(i, (0, t)) for i, span in enumerate(pairwise(cu_seqlens)) for t in range(*span)]


def _first_states(x: Array, state: Array, cu_seqlens: Array, *row: int) -> Array:
    count = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
    return np.zeros((count, *row), x.dtype) if state is None else state.astype(x.dtype)


def _silu(r: Round, x: Array) -> tuple[Array, Array]:
    """Its value and its slope."""
    sigmoid = r(1 / (1 + np.exp(-x)))
    return r(x * sigmoid), r(sigmoid * r(1 + x * (1 - sigmoid)))


def _delta_rule(
    r: Round,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    cu_seqlens: Array = None,
) -> Result:
    def outer(a: Array, b: Array) -> Array:
        return a[:, :, None] * b[:, None]

    def by_key(matrix: Array, key: Array) -> Array:
        return r(np.einsum("hkv,hk->hv", matrix, key))

    def by_value(matrix: Array, value: Array) -> Array:
        return r(np.einsum("hkv,hv->hk", matrix, value))

    def length(x: Array) -> Array:
        return r(np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)) if normalize_qk else 1.0

    group, factor = v.shape[2] // q.shape[2], q.shape[3] ** -0.5 if scale is None else scale
    queries, keys = (np.repeat(r(x / length(x)), group, 2) for x in (q, k))
    decay, strength = r(np.exp(g))[..., None, None], beta[..., None]
    states = _first_states(v, state, cu_seqlens, v.shape[2], q.shape[3], v.shape[3])
    out, steps = np.zeros_like(v), []
    for i, at in _tokens(v, cu_seqlens):
        decayed = r(decay[at] * states[i])
        miss = r(v[at] - by_key(decayed, keys[at]))
        states[i] = after = r(decayed + outer(keys[at], r(strength[at] * miss)))
        out[at] = r(by_key(after, queries[at]) * factor)
        steps.append((i, at, decayed, miss, after))

    def to_input(x: Array, gradient: Array) -> Array:
        total, unit = r(gradient.reshape(*x.shape[:3], group, x.shape[3]).sum(3)), r(x / length(x))
        return r(total - normalize_qk * unit * (unit * total).sum(-1, keepdims=True)) / length(x)

    def backward(dout: Array, dstate: Array) -> dict[str, Array]:
        dq, dk, dv, dg, dbeta = map(np.zeros_like, (queries, keys, v, g, beta))
        dstate = dstate.copy()
        for i, at, decayed, miss, after in reversed(steps):
            dq[at] = by_value(after, dout[at]) * factor
            dafter = r(dstate[i] + outer(queries[at], dout[at]) * factor)
            du = by_key(dafter, keys[at])
            dv[at], dbeta[at] = r(strength[at] * du), (du * miss).sum(-1)
            dk[at] = by_value(dafter, strength[at] * miss) - by_value(decayed, dv[at])
            ddecayed = r(dafter - outer(keys[at], dv[at]))
            dg[at], dstate[i] = r(ddecayed * decayed).sum((1, 2)), r(decay[at] * ddecayed)
        return {"q": to_input(q, dq), "k": to_input(k, dk), "v": dv, "g": dg, "beta": dbeta, "state": dstate}

    return (out, states), backward


def _convolution(
    r: Round,
    x: Array,
    weight: Array,
    bias: Array = None,
    state: Array = None,
    activation: str | None = "silu",
    cu_seqlens: Array = None,
) -> Result:
    states = _first_states(x, state, cu_seqlens, weight.shape[1] - 1, len(weight))
    out, steps = np.zeros_like(x), []
    for i, at in _tokens(x, cu_seqlens):
        window = np.concatenate([states[i], x[at][None]])
        total = r(r(window * weight.T).sum(0) + (0.0 if bias is None else bias))
        (out[at], slope), states[i] = _silu(r, total) if activation else (total, 1.0), window[1:]
        steps.append((i, at, window, slope))

    def backward(dout: Array, dstate: Array) -> dict[str, Array]:
        dx, dweight, dbias, dstate = np.zeros_like(x), 0 * weight, 0 * weight[:, 0], dstate.copy()
        for i, at, window, slope in reversed(steps):
            dtotal = r(dout[at] * slope)
            dwindow = r(dtotal * weight.T)
            dwindow[1:] = r(dwindow[1:] + dstate[i])
            dx[at], dstate[i] = dwindow[-1], dwindow[:-1]
            dweight, dbias = dweight + r(window * dtotal).T, dbias + dtotal
        return {"x": dx, "weight": dweight, "bias": dbias, "state": dstate}

    return (out, states), backward


def _gated_norm(r: Round, x: Array, gate: Array, weight: Array = None, eps: float = 1e-6) -> Result:
    (normed,), norm_backward = norm_formula(False, r, x, weight=weight, eps=eps)
    factor, slope = _silu(r, gate)
    return (r(normed * factor),), lambda dy: norm_backward(r(dy * factor)) | {"gate": r(dy * normed) * slope}


def _plain_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, normalize_qk: bool
) -> tuple[Tensor, Tensor]:
    dtype, group, outputs = q.dtype, v.shape[2] // q.shape[2], []
    q, k, v, g, beta = (x.astype("float32") for x in (q, k, v, g, beta))
    if normalize_qk:
        q, k = (x * paddle.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    q, k = (x.repeat_interleave(group, 2).unsqueeze(3) for x in (q * q.shape[3] ** -0.5, k))
    for t in range(v.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        written = beta[:, t, :, None, None] * (v[:, t, :, None] - k[:, t] @ state)
        state = state + paddle.matmul(k[:, t], written, transpose_x=True)
        outputs.append((q[:, t] @ state).squeeze(2))
    return paddle.stack(outputs, 1).astype(dtype), state


def _plain_convolution(x: Tensor, weight: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    extended = paddle.concat([state, x], 1)
    out = F.conv1d(extended.transpose([0, 2, 1]), weight.unsqueeze(1), groups=x.shape[2])
    return F.silu(out).transpose([0, 2, 1]), extended[:, x.shape[1] :]


def _uniform(low: float, high: float, *shape: int) -> Input:
    return Input(lambda random: random.uniform(low, high, shape), trainable=True)


def rule(label: str, *sizes: int, states: int | None = None, **changes: Argument) -> Case:
    """`sizes` are B, S, Hk, Hv, Dk and Dv."""
    batch, tokens, key_heads, heads, key_dim, value_dim = sizes
    keys = normal(batch, tokens, key_heads, key_dim, spread=key_dim**-0.5 / 2)
    arguments: dict[str, Argument] = {
        "q": keys,
        "k": keys,
        "v": normal(batch, tokens, heads, value_dim),
        "g": _uniform(-0.2, 0, batch, tokens, heads),
        "beta": _uniform(0, 1, batch, tokens, heads),
        "state": normal(batch if states is None else states, heads, key_dim, value_dim, dtype="float32"),
    }
    return case("gated_delta_rule", label, **arguments | changes)


def convolution(label: str, *sizes: int, states: int | None = None, **changes: Argument) -> Case:
    """`sizes` are B, S, C and the width."""
    batch, tokens, channels, width = sizes
    arguments: dict[str, Argument] = {
        "x": normal(batch, tokens, channels),
        "weight": normal(channels, width, spread=0.5),
        "state": normal(batch if states is None else states, width - 1, channels),
    }
    return case("causal_conv1d", label, **arguments | changes)


def _norm(label: str, *shape: int, **changes: Argument) -> Case:
    arguments: dict[str, Argument] = {"x": normal(*shape), "gate": normal(*shape, spread=3)}
    return case("gated_rms_norm", label, **arguments | {"weight": weight(shape[-1])} | changes)


def _cases() -> Iterator[Case]:
    yield rule("model", 2, 8, 2, 4, 32, 32, normalize_qk=True)
    yield rule("model-one-token", 2, 1, 1, 2, 128, 128, normalize_qk=True)
    yield rule("many-chunks", 1, 150, 1, 3, 17, 9, scale=0.7, state=None)
    yield rule("one-token-size-5", 1, 1, 2, 2, 3, 5)
    yield rule("packed", 1, 80, 2, 2, 8, 16, states=5, cu_seqlens=_PACKED, normalize_qk=True)
    yield rule("packed-from-zeros", 1, 80, 1, 2, 5, 4, state=None, cu_seqlens=_PACKED)
    yield rule("only-padding", 1, 3, 1, 1, 4, 4, cu_seqlens=fixed([0, 0], "int64"))
    # Weak decays between strong ones, which a difference of running sums gets wrong.
    strong = Input(
        lambda random: random.choice([-0.01, -0.02, -0.03, -90, -3e4, -np.inf], (1, 70, 2)), None, True
    )
    yield rule("strong-decay", 1, 70, 1, 2, 8, 8, g=strong)
    # With equal keys, the powers of a chunk's triangle grow as binomial coefficients.
    k, g, beta = (
        normal(1, 70, 1, 8, mean=1, spread=0.01),
        _uniform(-1e-3, 0, 1, 70, 1),
        _uniform(0.95, 1, 1, 70, 1),
    )
    yield rule("equal-keys", 1, 70, 1, 1, 8, 8, normalize_qk=True, k=k, g=g, beta=beta)
    yield rule("float32-decay", 1, 5, 1, 2, 8, 8, g=normal(1, 5, 2, mean=-1, spread=0.2, dtype="float32"))
    yield rule("no-tokens", 2, 0, 1, 2, 4, 4)

    yield convolution("model", 2, 8, 256, 4)
    yield convolution("model-one-token", 2, 1, 256, 4)
    yield convolution("from-zeros", 2, 2, 17, 4, state=None, bias=normal(17))
    yield convolution("many-rows", 1, 300, 40, 2, activation=None, bias=normal(40, dtype="float32"))
    yield convolution("width-9", 2, 12, 5, 9)
    yield convolution("packed", 1, 80, 33, 4, states=5, cu_seqlens=_PACKED, bias=normal(33))
    yield convolution("no-tokens", 2, 0, 8, 4)

    yield _norm("model", 2, 8, 4, 128)
    yield _norm("width-17", 3, 5, 17, eps=0.1)
    yield _norm("many-rows", 1031, 72, weight=weight(72, "float32"))
    yield _norm("no-weight", 5, 33, weight=None)
    yield _norm("no-rows", 0, 8)


def _state_dtype(dtypes: dict[str, str]) -> dict[int, str]:
    return {1: "float64" if dtypes["q"] == "float64" else "float32"}


OPERATORS = [
    Operator("gated_delta_rule", _delta_rule, _plain_rule, output_dtypes=_state_dtype),
    Operator("causal_conv1d", _convolution, _plain_convolution),
    Operator("gated_rms_norm", _gated_norm, lambda x, gate, weight: plain_rms_norm(x, weight) * F.silu(gate)),
]
CASES = list(_cases())
BENCHMARKS = [
    rule("64-tokens", 1, 64, 8, 16, 128, 128, normalize_qk=True),
    rule("one-token", 1, 1, 16, 32, 128, 128, normalize_qk=True),
    convolution("256x2048", 1, 256, 2048, 4),
    _norm("8192x128", 8192, 128),
]
