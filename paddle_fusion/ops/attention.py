"""Attention with memory linear in length, on dense batches or packed sequences."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.dispatch import Operator, untraced
from paddle_fusion.core.layouts import bshd_sizes
from paddle_fusion.core.tensors import INDEX_DTYPES, UNKNOWN, dtype_name

Window = tuple[int | None, int | None]


@untraced
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    layout: str = "bshd",
    return_lse: bool = False,
) -> Any:
    """softmax(cap(q kᵀ * scale) + mask) v, where cap(s) = softcap * tanh(s / softcap).

    `layout` is "bshd" or "bhsd", for inputs and output. Key/value heads divide query heads. Query i
    of S stands at key i + K - S: `causal` hides the keys after it, and `window=(left, right)` counts
    its visible neighbours, None for unlimited. `mask` broadcasts to [B, H, S, K] and is bool (True
    keeps) or additive. A row that sees no key gives zeros. `dropout` follows `paddle.seed`.

    With `return_lse`, returns (output, lse): the scores' log-sum-exp as [B, H, S] in float32 (float64
    for float64), -inf where no key is seen. Both are differentiable.
    """
    seed = _dropout_seed(q) if dropout != 0 else None
    window = tuple(window) if isinstance(window, list) else window
    return _ATTENTION.run(
        q, k, v, mask, seed, causal, scale, window, softcap, dropout, checks.lowered(layout), return_lse
    )


@untraced
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Attention within each of several sequences packed as [tokens, H, D].

    Sequence i owns rows cu_seqlens[i] to cu_seqlens[i + 1]. Offsets start at 0, sequences may be empty,
    and rows past the last offset give zeros.
    """
    cu_seqlens_k = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    return _ATTENTION_VARLEN.run(q, k, v, cu_seqlens_q, cu_seqlens_k, causal, scale)


def _dropout_seed(q: Tensor) -> Tensor:
    seed = paddle.randint(0, 2**31 - 1, [1], dtype="int64")
    return (
        seed._copy_to(q.place, False) if isinstance(q, Tensor) and not seed.place._equals(q.place) else seed
    )


def check_options(causal: bool, scale: float | None, window: Window | None, softcap: float | None) -> None:
    checks.flag("causal", causal)
    if scale is not None:
        checks.number("scale", scale)
    if softcap is not None:
        checks.number("softcap", softcap, 0, exclusive=True)
    if window is not None:
        if not isinstance(window, tuple) or len(window) != 2:
            raise TypeError(f"window is {window!r}; expected (left, right), each a count or None")
        for name, reach in zip(("window[0]", "window[1]"), window, strict=True):
            if reach is not None:
                checks.integer(name, reach)


def check_heads(name: str, heads: int, kv_heads: int) -> None:
    if UNKNOWN not in (heads, kv_heads) and (heads % kv_heads if kv_heads else heads):
        raise ValueError(f"{name} has {kv_heads} heads; expected a divisor of the {heads} query heads")


def _check_qkv(q: Tensor, k: Tensor, v: Tensor, layout: str) -> None:
    checks.tensor("q", q, ranks=(len(layout),))
    checks.tensor("k", k, (dtype_name(q),))
    checks.tensor("v", v, (dtype_name(q),))
    expected = [size if axis in "bd" else UNKNOWN for axis, size in zip(layout, q.shape, strict=True)]
    checks.shape("k", k, expected, "to go with q")
    checks.shape("v", v, k.shape, "the shape of k")
    check_heads("k", q.shape[layout.index("h")], k.shape[layout.index("h")])


def _check_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    causal: bool,
    scale: float | None,
    window: Window | None,
    softcap: float | None,
    dropout: float,
    layout: str,
    return_lse: bool,
) -> None:
    checks.choice("layout", layout, ("bshd", "bhsd"))
    _check_qkv(q, k, v, layout)
    batch, length, heads, _ = bshd_sizes(q, layout)
    checks.mask(mask, [batch, heads, length, k.shape[layout.index("s")]])
    check_options(causal, scale, window, softcap)
    checks.flag("return_lse", return_lse)
    checks.number("dropout", dropout, 0)
    if dropout >= 1:
        raise ValueError(f"dropout is {dropout}; expected a probability below 1")


def _check_attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    causal: bool,
    scale: float | None,
) -> None:
    _check_qkv(q, k, v, "shd")
    checks.tensor("cu_seqlens_q", cu_seqlens_q, INDEX_DTYPES, (1,))
    checks.tensor("cu_seqlens_k", cu_seqlens_k, INDEX_DTYPES, (1,))
    if cu_seqlens_q.shape[0] == 0:
        raise ValueError("cu_seqlens_q is empty; expected offsets that start at 0")
    checks.shape("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, "the shape of cu_seqlens_q")
    check_options(causal, scale, None, None)


_ATTENTION = Operator(_check_attention)
_ATTENTION_VARLEN = Operator(_check_attention_varlen)
