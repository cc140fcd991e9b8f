"""Validates a request's prompt against the model, and removes its padding."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from paddle import Tensor

from paddle_fusion.core import checks
from paddle_fusion.core.indices import check_values
from paddle_fusion.core.portable import take
from paddle_fusion.core.tensors import UNKNOWN, to_device_of
from paddle_fusion.engine.request import Request


class CheckedPrompt(NamedTuple):
    ids: np.ndarray  # [S]
    embedded: np.ndarray  # [S], bool: the tokens that take the next row of `embeddings`
    embeddings: Tensor | None  # [n, 1 + deepstack layers, hidden]
    positions: np.ndarray  # [axes, S]
    types: np.ndarray  # [S]
    draft: np.ndarray  # [any]


def checked_prompt(request: Request, embedding: Tensor, axes: int, max_length: int) -> CheckedPrompt:
    ids = _integers("ids", request.ids, [UNKNOWN])
    kept = np.ones(len(ids), bool)
    if request.attention_mask is not None:
        kept = _integers("attention_mask", request.attention_mask, [len(ids)], kinds="iubf") != 0
    if not 0 < (length := int(kept.sum())) < max_length:
        expected = f"fewer than {max_length}" if length else "at least one"
        raise ValueError(f"the prompt has {length} tokens; expected {expected}")

    embedded, embeddings = _embedded(request, ids, kept, embedding)
    check_values("ids", ids[kept & ~embedded], len(embedding))
    if request.position_ids is None:
        positions = np.arange(length)
    else:
        shapes = [len(ids)], [1, len(ids)], [axes, len(ids)]
        positions = _integers("position_ids", request.position_ids, *shapes)[..., kept]
        check_values("position_ids", positions.ravel(), 2**31)
    types = np.zeros_like(ids)
    if request.token_types is not None:
        types = _integers("token_types", request.token_types, [len(ids)], kinds="iub")
        check_values("token_types", types, 2)
    draft = _integers("draft", () if request.draft is None else request.draft, [UNKNOWN])
    check_values("draft", draft, len(embedding))
    positions = np.broadcast_to(positions, (axes, length))
    return CheckedPrompt(ids[kept], embedded[kept], embeddings, positions, types[kept], draft)


def _embedded(
    request: Request, ids: np.ndarray, kept: np.ndarray, table: Tensor
) -> tuple[np.ndarray, Tensor | None]:
    embeddings = request.embeddings
    if request.image_token is None:
        embedded = np.full(len(ids), embeddings is not None)
    else:
        embedded = kept & (ids == request.image_token)
    if embeddings is None:
        if embedded.any():
            raise ValueError(f"ids holds {embedded.sum()} image token(s); expected embeddings for them")
        return embedded, None
    why = "one row for each " + ("id" if request.image_token is None else "image token")
    checks.shape(
        "embeddings", embeddings, [int(embedded.sum()), *embeddings.shape[1:-1], table.shape[1]], why
    )
    if embeddings.shape[1] == 0:
        raise ValueError(f"embeddings has shape {list(embeddings.shape)}; expected [n, 1 or more, hidden]")
    if not embeddings.place._equals(table.place):
        raise ValueError(f"embeddings is on {embeddings.place}; expected {table.place}, as the model is")
    if not embedded.any():
        return embedded, None
    # A copy, so that the caller may reuse its tensor while the request waits.
    stacked = embeddings.detach().reshape([len(embeddings), -1, table.shape[1]])
    return embedded, take(stacked, to_device_of(embeddings, np.flatnonzero(kept[embedded])))


def _integers(name: str, x: object, *shapes: list[int], kinds: str = "iu") -> np.ndarray:
    values = np.asarray(x.numpy() if isinstance(x, Tensor) else x)
    if values.size and values.dtype.kind not in kinds:
        raise TypeError(f"{name} holds {values.dtype}; expected integers")
    if not any(len(shape) == values.ndim and all(map(checks.agree, shape, values.shape)) for shape in shapes):
        expected = " or ".join(dict.fromkeys(str(shape).replace(str(UNKNOWN), "any") for shape in shapes))
        raise ValueError(f"{name} has shape {list(values.shape)}; expected {expected}")
    return values.astype(np.int64)
