"""Every operator in NumPy, with analytic gradients, and the error allowed against it.

A formula takes the operator's arguments by name after `r`, which it applies to every intermediate
result, and returns (outputs, backward). With no rounding it is the float64 reference; with rounding
it is the naive same-dtype formula, whose error sets the bound. `backward` takes one gradient per
output and returns the inputs' gradients by name.

Imports only NumPy, so that a harness without Paddle can load this file by path.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

Array = Any
Round = Callable[[Array], Array]
Result = tuple[tuple[Array, ...], Callable[..., dict[str, Array]]]

EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


def round_to(x: Array, dtype: str) -> Array:
    """The nearest values of `dtype`, ties to even. 16-bit values are held as float32."""
    if dtype != "bfloat16":
        return np.asarray(x).astype(dtype).astype(np.promote_types(dtype, "float32"))
    bits = np.array(x, np.float32).view(np.uint32)
    rounded = (bits + (0x7FFF + (bits >> 16 & 1))) & np.uint32(0xFFFF0000)
    return np.where(np.isnan(x), bits, rounded).view(np.float32)


def _sum_to(x: Array, shape: Sequence[int]) -> Array:
    """Undoes broadcasting."""
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return np.sum(x, tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def _relayout(x: Array, source: str, target: str) -> Array:
    return x.transpose([source.index(axis) for axis in target])


def _norm(
    centred: bool,
    r: Round,
    x: Array,
    residual: Array = None,
    weight: Array = None,
    bias: Array = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
) -> Result:
    def mean(a: Array) -> Array:
        return r(a.sum(-1, keepdims=True) / max(a.shape[-1], 1))

    eps = (1e-5 if centred else 1e-6) if eps is None else eps
    total = x if residual is None else r(x + residual)
    shifted = r(total - mean(total)) if centred else total
    inverse = r(1 / np.sqrt(mean(r(shifted * shifted)) + eps))
    unit, scale = r(shifted * inverse), r((1.0 if weight is None else weight) + weight_offset)
    y = r(r(unit * scale) + (0.0 if bias is None else bias))

    def backward(dy: Array, dtotal: Array = 0.0) -> dict[str, Array]:
        g = r(dy * scale)
        dx = r(g - r(unit * mean(r(g * unit))))
        dx = r(r(inverse * (r(dx - mean(g)) if centred else dx)) + dtotal)
        width = x.shape[-1:]
        return {"x": dx, "residual": dx, "weight": _sum_to(r(dy * unit), width), "bias": _sum_to(dy, width)}

    return ((y,) if residual is None else (y, total)), backward


def _activate(r: Round, x: Array, activation: str) -> tuple[Array, Array]:
    """The value and the slope. Each activation is x * gate(x)."""
    if activation == "relu":
        return np.where(x <= 0, 0, x), (x > 0).astype(x.dtype)
    if activation == "gelu":
        gate = r(0.5 * r(1 + r(np.vectorize(math.erf, otypes=[x.dtype])(r(x * math.sqrt(0.5))))))
        gate_slope = r(np.exp(r(-0.5 * x * x)) / math.sqrt(2 * math.pi))
    else:
        a, b = {"silu": (1, 0), "quick_gelu": (1.702, 0), "gelu_tanh": (math.sqrt(8 / math.pi), 0.044715)}[
            activation
        ]
        gate = r(1 / (1 + np.exp(-r(a * x * r(1 + b * x * x) if b else a * x))))
        gate_slope = r(r(gate * r(1 - gate)) * r(a * (1 + 3 * b * x * x)))
    return r(x * gate), r(gate + r(x * gate_slope))


def _gated(activation: str, r: Round, x: Array, y: Array = None) -> Result:
    gate, up = np.split(x, 2, axis=-1) if y is None else (x, y)
    value, slope = _activate(r, gate, activation)

    def backward(dz: Array) -> dict[str, Array]:
        dgate, dup = r(r(dz * up) * slope), r(dz * value)
        return {"x": np.concatenate([dgate, dup], -1)} if y is None else {"x": dgate, "y": dup}

    return (r(value * up),), backward


def _geglu(r: Round, x: Array, y: Array = None, approximate: str = "tanh") -> Result:
    return _gated("gelu_tanh" if approximate == "tanh" else "gelu", r, x, y)


def _bias_act(r: Round, x: Array, bias: Array = None, activation: str = "gelu_tanh") -> Result:
    value, slope = _activate(r, x if bias is None else r(x + bias), activation)
    return (value,), lambda dy: {"x": r(dy * slope), "bias": _sum_to(r(dy * slope), x.shape[-1:])}


def _rotate(
    r: Round, x: Array, cos: Array, sin: Array, position_ids: Array, interleaved: bool, layout: str
) -> tuple[Array, Callable[[Array], tuple[Array, Array, Array]]]:
    """One tensor's rotation, and the function from its gradient to those of x, cos and sin."""
    x, width = _relayout(x, layout, "bshd"), cos.shape[-1]

    def as_bnr(table: Array) -> Array:  # a view
        return (
            _relayout(table, layout, "bshd")[:, :, 0]
            if table.ndim == 4
            else table[(None,) * (3 - table.ndim)]
        )

    batches = np.arange(x.shape[0])[:, None] % max(len(as_bnr(cos)), 1)
    rows = (batches, np.arange(x.shape[1]) if position_ids is None else position_ids)
    c, s = (as_bnr(table)[rows][:, :, None] for table in (cos, sin))
    channel = np.arange(width)
    partner = channel ^ 1 if interleaved else (channel + width // 2) % max(width, 1)
    sign = np.where(partner > channel, -1, 1).astype(x.dtype)
    y = x.copy()
    y[..., :width] = r(r(x[..., :width] * c) + r(sign * x[..., partner] * s))

    def backward(dy: Array) -> tuple[Array, Array, Array]:
        dx = _relayout(dy, layout, "bshd").copy()
        g, dcos, dsin = dx[..., :width].copy(), np.zeros_like(cos), np.zeros_like(sin)
        dx[..., :width] = r(r(g * c) + r(g * s * sign)[..., partner])
        np.add.at(as_bnr(dcos), rows, r(g * x[..., :width]).sum(2))
        np.add.at(as_bnr(dsin), rows, r(g * sign * x[..., partner]).sum(2))
        return _relayout(dx, "bshd", layout), dcos, dsin

    return _relayout(y, "bshd", layout), backward


def _rope(
    r: Round,
    q: Array,
    cos: Array,
    sin: Array,
    k: Array = None,
    position_ids: Array = None,
    interleaved: bool = False,
    layout: str = "bshd",
) -> Result:
    turns = [_rotate(r, x, cos, sin, position_ids, interleaved, layout) for x in (q, k) if x is not None]

    def backward(*incoming: Array) -> dict[str, Array]:
        dx, dcos, dsin = zip(*(undo(dy) for (_, undo), dy in zip(turns, incoming, strict=True)), strict=True)
        return {**dict(zip("qk", dx, strict=False)), "cos": sum(dcos), "sin": sum(dsin)}

    return tuple(y for y, _ in turns), backward


def _rope_qkv(
    r: Round,
    qkv: Array,
    cos: Array,
    sin: Array,
    num_heads: int,
    num_kv_heads: int,
    position_ids: Array = None,
    key_cos: Array = None,
    key_sin: Array = None,
    groups: int = 1,
    interleaved: bool = False,
    layout: str = "bshd",
) -> Result:
    total = num_heads + 2 * num_kv_heads
    heads = qkv.reshape(*qkv.shape[:2], total, qkv.shape[2] // total)
    cuts = [num_heads // groups, (num_heads + num_kv_heads) // groups]
    of_q, of_k, of_v = (part.ravel() for part in np.split(np.arange(total).reshape(groups, -1), cuts, axis=1))
    key_tables = (cos, sin) if key_cos is None else (key_cos, key_sin)
    q, undo_q = _rotate(r, heads[:, :, of_q], cos, sin, position_ids, interleaved, layout)
    k, undo_k = _rotate(r, heads[:, :, of_k], *key_tables, position_ids, interleaved, layout)

    def backward(dq: Array, dk: Array, dv: Array) -> dict[str, Array]:
        d = np.empty_like(heads)
        d[:, :, of_q], dcos, dsin = undo_q(dq)
        d[:, :, of_k], dkey_cos, dkey_sin = undo_k(dk)
        d[:, :, of_v] = dv
        if key_cos is None:
            dcos, dsin = dcos + dkey_cos, dsin + dkey_sin
        return {
            "qkv": d.reshape(qkv.shape),
            "cos": dcos,
            "sin": dsin,
            "key_cos": dkey_cos,
            "key_sin": dkey_sin,
        }

    return (q, k, heads[:, :, of_v]), backward


def _softmax(r: Round, scores: Array, mask: Array) -> tuple[Array, Array]:
    """Probabilities and log-sum-exp. A hidden score is -inf even if it was NaN."""
    if mask is not None and mask.dtype == bool:
        scores = np.where(mask, scores, -np.inf)
    elif mask is not None:
        scores = np.where(mask == -np.inf, -np.inf, r(scores + mask))
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    blind = peak == -np.inf
    weights = r(np.exp(r(scores - np.where(blind, 0, peak))))
    total = np.where(blind, 1, r(weights.sum(-1, keepdims=True)))
    return r(weights / total), (peak + np.log(total))[..., 0]


def _softmax_backward(r: Round, p: Array, dp: Array, dlse: Array = 0.0) -> Array:
    return r(p * r(dp - r(r(p * dp).sum(-1, keepdims=True)) + dlse))


def _masked_softmax(r: Round, x: Array, mask: Array = None, scale: float = 1.0) -> Result:
    p, _ = _softmax(r, r(x * scale), mask)

    def backward(dp: Array) -> dict[str, Array]:
        ds = _softmax_backward(r, p, dp)
        return {"x": r(ds * scale), "mask": _sum_to(ds, np.shape(mask))}

    return (p,), backward


def _attention(
    r: Round,
    q: Array,
    k: Array,
    v: Array,
    mask: Array = None,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    layout: str = "bshd",
    return_lse: bool = False,
    dropout_factors: Array = 1.0,  # [B, H, S, K]: 0 where dropped, 1 / (1 - dropout) elsewhere
) -> Result:
    q, k, v = (_relayout(x, layout, "bhsd") for x in (q, k, v))
    (batch, kv_heads, keys, size), queries = k.shape, q.shape[2]
    group = q.shape[1] // max(kv_heads, 1)
    k, v = np.repeat(k, group, 1), np.repeat(v, group, 1)
    scale = max(size, 1) ** -0.5 if scale is None else scale
    scores, cap_slope = r(r(q @ k.swapaxes(2, 3)) * scale), 1.0
    if softcap is not None:
        capped = r(np.tanh(r(scores / softcap)))
        scores, cap_slope = r(capped * softcap), r(1 - r(capped * capped))
    ahead = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries)
    left, right = (np.inf if reach is None else reach for reach in window or (None, None))
    seen = (ahead >= -left) & (ahead <= (0 if causal else right))
    hiding = seen if mask is None else seen & mask if mask.dtype == bool else np.where(seen, mask, -np.inf)
    p, lse = _softmax(r, scores, hiding)
    kept = r(p * dropout_factors)
    output = _relayout(r(kept @ v), "bhsd", layout)

    def backward(do: Array, dlse: Array = None) -> dict[str, Array]:
        do = _relayout(do, layout, "bhsd")
        dp = r(r(do @ v.swapaxes(2, 3)) * dropout_factors)
        ds = _softmax_backward(r, p, dp, 0.0 if dlse is None else dlse[..., None])
        dproduct = r(r(ds * cap_slope) * scale)
        dk, dv = (
            r(a.swapaxes(2, 3) @ b).reshape(batch, kv_heads, group, keys, size).sum(2)
            for a, b in ((dproduct, q), (kept, do))
        )
        gradients = {"q": r(dproduct @ k), "k": dk, "v": dv}
        gradients = {name: _relayout(x, "bhsd", layout) for name, x in gradients.items()}
        return {**gradients, "mask": _sum_to(ds, np.shape(mask))}

    return ((output, lse) if return_lse else (output,)), backward


def _attention_varlen(
    r: Round, q: Array, k: Array, v: Array, cu_seqlens_q: Array, cu_seqlens_k: Array = None, **options: Any
) -> Result:
    q_spans, k_spans = (
        [np.s_[None, start:stop] for start, stop in zip(offsets, offsets[1:], strict=False)]  # noqa: RUF007
        for offsets in (cu_seqlens_q, cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k)
    )
    output, sequences = np.zeros_like(q), []
    for rows, keys in zip(q_spans, k_spans, strict=True):
        (output[rows],), undo = _attention(r, q[rows], k[keys], v[keys], **options)
        sequences.append((rows, keys, undo))

    def backward(do: Array) -> dict[str, Array]:
        dq, dk, dv = np.zeros_like(q), np.zeros_like(k), np.zeros_like(v)
        for rows, keys, undo in sequences:
            part = undo(do[rows])
            dq[rows], dk[keys], dv[keys] = part["q"], part["k"], part["v"]
        return {"q": dq, "k": dk, "v": dv}

    return (output,), backward


def _repetition_penalty(r: Round, logits: Array, input_ids: Array, penalty: float) -> Result:
    seen = np.zeros(logits.shape, bool)
    for row in np.ndindex(logits.shape[:-1]):
        seen[row][input_ids[row][input_ids[row] >= 0]] = True

    def penalise(x: Array) -> Array:
        return r(np.where(seen, np.where(logits < 0, x * penalty, x / penalty), x))

    return (penalise(logits),), lambda dy: {"logits": penalise(dy)}


def _linear_cross_entropy(
    r: Round, hidden: Array, weight: Array, labels: Array, ignore_index: int = -100, reduction: str = "mean"
) -> Result:
    logits, counted = r(hidden @ weight), labels != ignore_index
    p, lse = _softmax(r, logits, None)
    is_label = np.arange(weight.shape[1]) == labels[..., None]
    losses = np.where(counted, r(r(lse) - np.where(is_label, logits, 0).sum(-1)), 0)
    divisor = max(int(counted.sum()), 1) if reduction == "mean" else 1

    def backward(dloss: Array) -> dict[str, Array]:
        dlogits = r(r(p - is_label) * r(counted * dloss / divisor)[..., None])
        rows = (range(labels.ndim), range(labels.ndim))
        return {"hidden": dlogits @ weight.T, "weight": np.tensordot(hidden, dlogits, rows)}

    return (r(losses if reduction == "none" else losses.sum() / divisor),), backward


FORMULAS: dict[str, Callable[..., Result]] = {
    "rms_norm": partial(_norm, False),
    "add_rms_norm": partial(_norm, False),
    "layer_norm": partial(_norm, True),
    "add_layer_norm": partial(_norm, True),
    "swiglu": partial(_gated, "silu"),
    "geglu": _geglu,
    "bias_act": _bias_act,
    "rope": _rope,
    "rope_qkv": _rope_qkv,
    "attention": _attention,
    "attention_varlen": _attention_varlen,
    "masked_softmax": _masked_softmax,
    "masked_softmax_": _masked_softmax,
    "repetition_penalty": _repetition_penalty,
    "repetition_penalty_": _repetition_penalty,
    "linear_cross_entropy": _linear_cross_entropy,
}


def evaluate(operator: str, arguments: dict[str, Any], dtype: str = "float64") -> Result:
    """The reference or, in another dtype, the naive formula. `key_tables` is key_cos and key_sin."""
    r = partial(round_to, dtype=dtype)
    with np.errstate(all="ignore"):
        inputs = {
            name: r(x) if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x
            for name, x in arguments.items()
        }
        outputs, backward = FORMULAS[operator](r, **inputs)

    def gradients(*incoming: Array) -> dict[str, Array]:
        with np.errstate(all="ignore"):
            return {name: r(x) for name, x in backward(*map(r, incoming)).items()}

    return outputs, gradients


class Target(NamedTuple):
    """What one output or gradient must be."""

    exact: Array
    dtype: str
    bound: float

    def error(self, actual: Array) -> float:
        """The largest difference; inf if the shape differs, or where the NaNs and infinities lie."""
        finite = np.isfinite(self.exact)
        if actual.shape != self.exact.shape or not np.array_equal(actual[~finite], self.exact[~finite], True):
            return math.inf
        worst = float(np.abs(actual[finite] - self.exact[finite]).max(initial=0))
        return math.inf if math.isnan(worst) else worst


def target(exact: Array, naive: Array, dtype: str, computed_in: str, is_gradient: bool = False) -> Target:
    """Allows twice the naive formula's error (three times for a gradient), plus a rounding floor.

    The floor is one step of `dtype` and a few of the arithmetic's own precision. A gradient can be
    a difference of terms near 1 that cancel, so the second part does not shrink with it.
    """

    def largest(x: Array) -> float:
        return float(np.abs(x[np.isfinite(x)]).max(initial=0))

    with np.errstate(all="ignore"):
        size, naive_error = largest(exact), largest(naive - exact)
    arithmetic = 256 * EPSILON["float64"] if computed_in == "float64" else 16 * EPSILON["float32"]
    floor = EPSILON[dtype] * size + arithmetic * max(size, is_gradient)
    return Target(exact, dtype, (3 if is_gradient else 2) * naive_error + floor)


class Expectation(NamedTuple):
    """One case in one dtype. Floating-point arrays are float32 or float64, exact in their `dtypes`."""

    inputs: dict[str, Array]
    dtypes: dict[str, str]
    outputs: list[Target]
    incoming: list[Array]  # one gradient per output, exact in that output's dtype
    gradients: dict[str, Target]  # of the trainable inputs


def expect(case: Any, dtype: str, gradients: bool = False) -> Expectation:
    """The inputs and right answers of a `cases.Case` whose first input has this dtype."""
    dtypes = {name: spec.dtype or dtype for name, spec in case.tensors.items()}
    with np.errstate(over="ignore"):
        inputs = {
            name: round_to(x, dtypes[name]) if dtypes[name] in EPSILON else x
            for name, x in case.arrays().items()
        }
    (exact, backward), (naive, naive_backward) = (
        evaluate(case.operator, inputs | case.options, precision) for precision in ("float64", dtype)
    )
    kinds = [dtype] * len(exact)
    if case.options.get("return_lse"):
        kinds[1] = "float64" if dtype == "float64" else "float32"
    if case.operator == "rope" and "k" in dtypes:
        kinds[1] = dtypes["k"]
    outputs = [target(*triple, dtype) for triple in zip(exact, naive, kinds, strict=True)]
    if not gradients:
        return Expectation(inputs, dtypes, outputs, [], {})
    random = np.random.default_rng(0)
    incoming = [round_to(random.standard_normal(y.exact.shape), y.dtype) for y in outputs]
    right, rough = backward(*incoming), naive_backward(*incoming)
    wanted = {name: target(right[name], rough[name], dtypes[name], dtype, True) for name in case.trainable}
    return Expectation(inputs, dtypes, outputs, incoming, wanted)
