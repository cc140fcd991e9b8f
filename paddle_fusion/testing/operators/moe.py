"""Test cases and references for `moe_route` and `nn.FusedMoE`.

A case names its experts' weights `gate_up_0`, `down_0`, `gate_up_1`, ...
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..framework import F, Tensor, paddle, pf
from ..inputs import normal
from ..numerics import Array, Result, Round, round_to
from ..spec import Case, Input, Operator, Prepared, case
from .activation import gated_formula


def route_formula(
    r: Round,
    logits: Array,
    top_k: int,
    scoring: str = "softmax",
    bias: Array = None,
    renormalize: bool = True,
    groups: int = 1,
    top_groups: int = 1,
    group_top: int = 2,
    scale: float = 1.0,
) -> Result:
    def score(x: Array) -> Array:
        if scoring == "sigmoid":
            return np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    keys = logits.astype("float64")  # their scores keep the order, but may round to one value
    if bias is not None or groups > 1:
        keys = score(keys) + (0 if bias is None else bias)
    for row in keys.reshape(-1, groups, keys.shape[-1] // groups):
        sums = np.sort(row)[:, -group_top:].sum(1)
        row[np.argsort(-sums, kind="stable")[top_groups:]] = -np.inf
    chosen = np.argsort(-keys, kind="stable")[..., :top_k]
    scores = r(score(logits))
    picked = np.take_along_axis(scores, chosen, -1)
    total = 1
    if renormalize:  # only ratios count, so the scores are taken relative to the largest, clear of underflow
        x = np.take_along_axis(logits, chosen, -1)
        logs = -np.logaddexp(0, -x) if scoring == "sigmoid" else x
        picked = r(np.exp(logs - logs.max(-1, keepdims=True)))
        total = r(picked.sum(-1, keepdims=True))

    def backward(dweights: Array, _: Array = None) -> dict[str, Array]:
        d, dlogs = dweights * scale / total, np.zeros_like(scores)
        d = d - (d * picked / total).sum(-1, keepdims=True) if renormalize else d
        np.put_along_axis(dlogs, chosen, r(d) * picked, -1)
        if scoring == "sigmoid":
            return {"logits": dlogs * (1 - scores)}
        return {"logits": r(dlogs - scores * dlogs.sum(-1, keepdims=True))}

    return (r(r(picked / total) * scale), chosen), backward


def _experts_in(weights: dict[str, Any]) -> list[tuple[Any, Any]]:
    count = sum(name.startswith("down_") for name in weights)
    return [(weights.pop(f"gate_up_{i}"), weights.pop(f"down_{i}")) for i in range(count)]


def moe_formula(
    r: Round,
    x: Array,
    router: Array,
    residual: Array = None,
    shared: bool = False,
    activation: str = "swiglu",
    weight_dtype: str | None = None,
    **rest: Any,
) -> Result:
    """Every expert sees every token, with a weight of 0 where it is not chosen. A shared one is the last."""
    experts, rows = _experts_in(rest), x.reshape(-1, x.shape[-1])
    if weight_dtype:
        experts = [tuple(round_to(w, weight_dtype).astype(w.dtype) for w in pair) for pair in experts]
    (weights, chosen), undo_route = route_formula(lambda y: y, rows @ router, **rest)
    shares = np.zeros([len(rows), len(experts)], x.dtype)
    np.put_along_axis(shares, chosen, r(weights), -1)
    shares[:, -1] += shared
    gated = [
        gated_formula("silu" if activation == "swiglu" else "gelu_tanh", r, r(rows @ w)) for w, _ in experts
    ]
    outputs = [r(hidden @ down) for ((hidden,), _), (_, down) in zip(gated, experts, strict=True)]
    y = r(sum(r(output * shares[:, i, None]) for i, output in enumerate(outputs))).reshape(x.shape)

    def backward(dy: Array) -> dict[str, Array]:
        drows, gradients = dy.reshape(rows.shape), {"residual": dy}
        dshares = np.stack([(drows * output).sum(1) for output in outputs], 1)
        dlogits = undo_route(np.take_along_axis(dshares, chosen, -1))["logits"]
        dx = dlogits @ router.T
        for i, (((hidden,), undo), (gate_up, down)) in enumerate(zip(gated, experts, strict=True)):
            doutput = r(drows * shares[:, i, None])
            dproduct = r(undo(r(doutput @ down.T))["x"])
            gradients |= {f"down_{i}": hidden.T @ doutput, f"gate_up_{i}": rows.T @ dproduct}
            dx = dx + dproduct @ gate_up.T
        return gradients | {"x": dx.reshape(x.shape), "router": rows.T @ dlogits}

    return (y if residual is None else r(y + residual),), backward


def _prepare(
    x: Tensor, router: Tensor, residual: Tensor | None = None, shared: bool = False, **rest: Any
) -> Prepared:
    experts = _experts_in(rest)
    last = experts.pop() if shared else None
    gate_up, down = zip(*experts, strict=True)
    return Prepared(partial(pf.nn.FusedMoE(router, gate_up, down, shared=last, **rest).forward, x, residual))


def _plain_route(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    weights, chosen = F.softmax(logits).topk(top_k)
    return weights / weights.sum(-1, keepdim=True), chosen


def _plain_moe(x: Tensor, router: Tensor, top_k: int, **rest: object) -> Tensor:
    (weights, chosen), y = _plain_route(x @ router, top_k), paddle.zeros_like(x)
    for index, (gate_up, down) in enumerate(_experts_in(rest)):
        tokens, ranks = (chosen == index).nonzero().unbind(1)
        if len(tokens):
            gate, up = (x[tokens] @ gate_up).chunk(2, axis=-1)
            y = y.index_add(tokens, 0, (F.silu(gate) * up) @ down * weights[tokens, ranks, None])
    return y


def _route_cases() -> Iterator[Case]:
    route, bias = partial(case, "moe_route"), normal(24, spread=0.1, dtype="float32", trainable=False)
    ties = Input(lambda random: random.integers(0, 3, (9, 12)).astype("float32"))
    yield route("model", logits=normal(2, 8, 64), top_k=6)
    yield route("plain-scores", logits=normal(9, 7), top_k=3, renormalize=False, scale=2.5)
    yield route("all-experts", logits=normal(5), top_k=5, scoring="sigmoid")
    yield route("ties", logits=ties, top_k=5)
    faint = Input(lambda random: random.normal(0, 2, (9, 12)) - np.arange(0, 180, 20)[:, None])
    yield route("faint-scores", logits=faint, top_k=3, scoring="sigmoid")
    yield route("bias", logits=normal(9, 24), top_k=4, bias=bias)
    yield route("groups", logits=normal(9, 24), top_k=4, bias=bias, scoring="sigmoid", groups=4, top_groups=2)
    yield route("best-of-group", logits=normal(9, 24), top_k=3, groups=8, top_groups=1, group_top=1)
    yield route("no-rows", logits=normal(0, 8), top_k=2)


def mixture(label: str, shape: tuple[int, ...], experts: int, width: int, top_k: int, **rest: object) -> Case:
    def weight(*sizes: int) -> Input:
        return normal(*sizes, spread=sizes[0] ** -0.5, trainable="weight_dtype" not in rest)._replace(
            parameter=True
        )

    hidden = shape[-1]
    weights: dict[str, Input] = {}
    for i in range(experts + ("shared" in rest)):
        weights |= {f"gate_up_{i}": weight(hidden, 2 * width), f"down_{i}": weight(width, hidden)}
    return case(
        "moe_experts", label, x=normal(*shape), router=weight(hidden, experts), top_k=top_k, **weights, **rest
    )


def _moe_cases() -> Iterator[Case]:
    yield mixture("model", (16, 64), 8, 32, 2)
    yield mixture("residual", (2, 3, 20), 4, 9, 2, residual=normal(2, 3, 20))
    yield mixture("unused-experts", (1, 21), 9, 10, 2, renormalize=False)
    yield mixture("shared-geglu", (7, 21), 3, 17, 3, shared=True, activation="geglu", scoring="sigmoid")
    yield mixture("many-tokens", (2100, 16), 3, 8, 2)
    yield mixture("no-rows", (0, 8), 2, 4, 1)
    for weight_dtype in ("float32", "bfloat16", "float16"):
        yield mixture(f"packed-{weight_dtype}", (11, 35), 5, 18, 2, shared=True, weight_dtype=weight_dtype)


OPERATORS = [
    Operator("moe_route", route_formula, _plain_route, output_dtypes=lambda dtypes: {1: "int64"}),
    Operator("moe_experts", moe_formula, _plain_moe, _prepare),
]
CASES = [*_route_cases(), *_moe_cases()]
BENCHMARKS = [
    case("moe_route", "1024x128", logits=normal(1024, 128), top_k=8),
    mixture("128x512-16-experts", (128, 512), 16, 256, 4),
]
