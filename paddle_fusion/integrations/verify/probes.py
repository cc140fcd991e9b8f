"""Probes: test inputs that distinguish candidate fused implementations, and sample calls for tracing."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np
import paddle
from paddle import Tensor

from paddle_fusion.core.tensors import to_device_of
from paddle_fusion.integrations.verify.symbols import BATCH, HELD, QUERIES

if TYPE_CHECKING:
    from typing_extensions import Self

    from paddle_fusion.integrations.forms.attention import FusedAttention

_POOL = 2**20 + 7


@cache
def _pool() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(_POOL, "float32")


def noise(seed: int, *shape: int) -> np.ndarray:
    """Normal values that depend on the arguments alone."""
    start = seed * 4099 % (_POOL // 4)
    return np.resize(_pool()[start : start + math.prod(shape)], shape)


@dataclass(frozen=True)
class Rows:
    """An input of [*shape, width], with rows of each of `sizes`."""

    shape: tuple[int, ...]
    width: int
    sizes: tuple[float, ...] = (1, 0.1, 3, 10)
    any_width: bool = field(default=False, kw_only=True)
    settings: dict[str, object] = field(default_factory=dict, kw_only=True)  # changed for the call
    optional: bool = field(default=False, kw_only=True)  # a difference leaves only such calls to the layer
    without: tuple[str, ...] = field(default=(), kw_only=True)  # the arguments that are None

    @property
    def has_past(self) -> bool:
        return False

    def __str__(self) -> str:
        return f"an input of {[*self.shape, self.width]}"

    def arguments(self, form: Any, like: Tensor, layer_idx: int = 0) -> dict[str, Any]:
        sizes = np.resize(np.array(self.sizes, "float32"), [*self.shape, 1])
        return {"x": to_device_of(like, (noise(1, *self.shape, self.width) + 0.25) * sizes)}

    def variations(self, form: object) -> list[Probe]:
        """What `form` must match too, once it has matched this."""
        return [replace(self, shape=(1, length)) for length in (1, 7) if len(self.shape) == 2]

    def path(self) -> Hashable:
        """Of the probes that match one form and agree in this, only the first is varied."""
        return len(self.shape), *self.settings

    def for_tracing(self) -> list[Self]:
        """Two calls of this kind, in which every length differs."""
        lengths = ((5, 7), BATCH, QUERIES)[3 - len(self.shape) :]
        return [
            replace(
                self,
                shape=tuple(sizes[run] for sizes in lengths),
                width=self.width + 16 * run * self.any_width,
                sizes=(1,),
                optional=False,
            )
            for run in range(2)
        ]


Probe = Rows


class CacheObject(Protocol):
    """As Transformers has them, of [B, heads, S, D]."""

    def update(
        self, k: Tensor, v: Tensor, layer_idx: int, cache_kwargs: dict[str, Tensor] | None = None
    ) -> tuple[Tensor, ...]: ...


class GrowingCache:
    """A `CacheObject` that records what it is given."""

    def __init__(self) -> None:
        self.pair: tuple[Tensor, ...] = ()
        self.extra_keys: tuple[str, ...] | None = None
        self.extras: list[Tensor] = []

    def update(
        self, k: Tensor, v: Tensor, layer_idx: int, cache_kwargs: dict[str, Tensor] | None = None
    ) -> tuple[Tensor, ...]:
        if cache_kwargs is not None:
            self.extra_keys, self.extras = tuple(cache_kwargs), list(cache_kwargs.values())
        held = self.pair
        self.pair = (paddle.concat([held[0], k], 2), paddle.concat([held[1], v], 2)) if held else (k, v)
        return self.pair


class TableFormat(NamedTuple):
    """How a layer may take its rotary tables."""

    kind: Literal["pair", "angles", "ids"]  # (cos, sin), the angles alone, or position ids
    rank: int
    width: int = 0


@dataclass(frozen=True, kw_only=True)
class Tokens(Rows):
    """A call of attention on `shape` = (batch, length) or (length,), after `held` earlier tokens."""

    takes_past: bool
    tables: TableFormat | None
    mask: str | None  # "dense", "padding", "heads", or a count of FlashMask's indices for each key
    packed: bool
    held: int = 0
    new_cache: Callable[[], CacheObject] | None = None  # else the past is a pair
    use_cache: bool = True
    optional: bool = True  # its tables and its mask are guesses at what the layer takes

    @property
    def has_past(self) -> bool:
        """A cache object counts, whether or not it holds tokens."""
        return bool(self.held or self.new_cache)

    def __str__(self) -> str:
        past = f" after {self.held}" * bool(self.held)
        return f"{self.shape[-1]} token(s){past}, with {'a' if self.mask else 'no'} mask"

    def arguments(self, form: Any, like: Tensor, layer_idx: int = 0) -> dict[str, Any]:
        tensor, attention = partial(to_device_of, like), form.attention
        batch, length = (1, *self.shape)[-2:]
        keys = self.held + length
        ids = (np.arange(3 * batch * length).reshape(3, batch, length) ** 2 + 2) % min(keys, 13)
        given = super().arguments(form, like) | self._mask(tensor, batch, attention.heads, length, keys)
        given |= {"position_ids": tensor(ids[0]), "cache_position": tensor(np.arange(self.held, keys))}
        given |= {
            "use_cache": self.use_cache,
            "token_type_ids": tensor(ids[1] % 2),
            attention.rule.positions: None,
        }
        given |= {"batch_size": batch, "return_dict": True, "output_attentions": False}
        if self.packed:
            given["cu_seqlens"] = tensor(np.unique(np.array([0, min(2, length), length], "int32")))
        if self.tables:
            kind, rank, width = self.tables
            cos, sin = (
                (noise(seed, *(3, batch, length, width)[-rank:]) * 0.7 for seed in (2, 3))
                if width
                else (0, 0)
            )
            source = {"pair": (cos, sin), "angles": cos, "ids": ids if rank == 3 else ids[0]}[kind]
            given[attention.rule.positions] = paddle.utils.map_structure(tensor, source)
        past = self._past(attention, tensor, batch, layer_idx)
        return given | {"past_key_value": past} | dict.fromkeys(self.without)

    def _past(
        self, attention: FusedAttention, tensor: Callable[[np.ndarray], Tensor], batch: int, layer_idx: int
    ) -> CacheObject | list[Tensor] | None:
        cache = self.new_cache() if self.new_cache else None
        if not self.held:
            return cache
        k, v = (noise(seed, batch, attention.kv_heads, self.held, attention.head_dim) for seed in (4, 5))
        if cache is None:
            return [tensor(x if attention.rule.cache_layout == "bhsd" else x.swapaxes(1, 2)) for x in (k, v)]
        cache.update(tensor(k), tensor(v), layer_idx)
        return cache

    def for_tracing(self) -> list[Self]:
        runs = zip(super().for_tracing(), HELD, strict=True)
        return [replace(x, held=held * self.has_past) for x, held in runs]

    def path(self) -> Hashable:
        return self.mask, self.takes_past and (self.tables, self.packed, len(self.shape))

    def _mask(
        self, tensor: Callable[[np.ndarray], Tensor], batch: int, heads: int, length: int, keys: int
    ) -> dict[str, Tensor]:
        if self.mask is None:
            return {}
        if self.mask.isdecimal():  # two documents
            later = np.arange(length) >= 2
            ends, starts = np.where(later, length, min(2, length)), later * 2
            columns = {"1": [ends], "2": [ends, starts], "4": [ends, ends * 0 + length, starts * 0, starts]}
            indices = np.tile(np.stack(columns[self.mask], -1), [batch, 1, 1, 1])
            return {"attn_mask_startend_row_indices": tensor(indices.astype("int32"))}
        # A bias, with holes that spare the first key. It is not causal, so it shows whether the layer is.
        bias = noise(
            6, batch, heads if self.mask == "heads" else 1, 1 if self.mask == "padding" else length, keys
        )
        hidden = (bias < -0.7) & (np.arange(keys) > 0)
        return {"attention_mask": tensor(np.where(hidden, np.finfo("float32").min, bias))}

    def variations(self, form: Any) -> list[Probe]:
        """Each kind of call keeps the batch, since one row cannot show code that mixes rows."""
        attention = form.attention
        one, long = (*self.shape[:-1], 1), (*self.shape[:-1], 20)
        varied = partial(replace, self, optional=False)
        probes = [varied(shape=(1,) * len(one)), varied(shape=long, use_cache=False), varied(shape=one)]
        others = ("padding", "heads") if self.mask == "dense" else ()
        probes += [replace(self, mask=mask, use_cache=x) for mask in others for x in (True, False)]
        for new_cache in attention.rule.caches if self.takes_past else ():
            # With no mask, some layers align their causal one with the first key, where ours takes the last.
            after = partial(replace, self, new_cache=new_cache, optional=bool(new_cache) or not self.mask)
            probes += [after(use_cache=x) for x in (True, False) if new_cache]
            if self.mask in (None, "dense"):  # row indices do not go with a past
                for shape, use_cache in product((one, self.shape), (True, False)):
                    probes.append(after(shape=shape, held=4, use_cache=use_cache))
                probes += [after(mask=mask, held=4, optional=True) for mask in others]
        return list(probes)
