"""Converts a model's own rotary cos and sin tables to the layout that `rope` takes.

The angles are still the model's, so its RoPE scaling and rounding are preserved. Each function receives the
attention layer, and the argument of `forward` from which that layer gets its tables.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from numbers import Real
from typing import TypeAlias

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fusion.core.precision import widen
from paddle_fusion.core.tensors import TENSOR_TYPES
from paddle_fusion.integrations.forms.form import Declined, setting
from paddle_fusion.integrations.verify.twin import is_projection, matrix_shape

Tables = tuple[Tensor, Tensor]
Source: TypeAlias = Tensor | Sequence[Tensor]  # angles, position ids or (cos, sin)
TableReader = Callable[[Layer, Source], Tables]


@contextmanager
def declining_misfits(is_probe: bool) -> Iterator[None]:
    """Each reader is only a guess at how a layer has its tables, until a probe has confirmed it."""
    try:
        yield
    except Exception as error:
        if not is_probe:
            raise
        raise Declined("its rotary tables have a layout that is not supported") from error


def head_dim_of(layer: Layer) -> int:
    if type(size := vars(layer).get("head_dim")) is int and size > 0:  # the usual case, at every call
        return size
    holders, names = (layer, setting(layer, "config")), ("head_dim", "head_size")
    size = _first_number(setting(x, name) for x in holders for name in names)
    if not size:
        heads = _first_number(setting(layer, name) for name in ("num_heads", "num_attention_heads"))
        projections = [x for x in Layer.children(layer) if is_projection(x)]
        if heads and projections:
            size = matrix_shape(projections[-1])[0] / heads
    if size < 1 or size % 1:
        raise Declined("it has no head_dim or num_heads that divides its width")
    return int(size)


def _first_number(settings: Iterable[object]) -> float:
    """Zero if there is none. A setting may be of any type, such as an array of sizes."""
    return next((float(x) for x in settings if isinstance(x, Real) and x), 0.0)


def has_head_dim(layer: Layer, size: int) -> bool:
    """Readers look it up at each call, though the layer's own code, and so its guards, may not."""
    with suppress(Declined):
        return head_dim_of(layer) == size
    return False


def is_pair(tables: Source) -> bool:
    """Whether it is a plain (cos, sin) of one shape and dtype."""
    if type(tables) not in (tuple, list) or len(tables) != 2:  # code may tell a named tuple from these
        return False
    cos, sin = tables
    are_tensors = isinstance(cos, TENSOR_TYPES) and isinstance(sin, TENSOR_TYPES)
    return are_tensors and (cos.shape, cos.dtype) == (sin.shape, sin.dtype)


def kind_of(source: Source, batch: int, length: int, dtype: paddle.dtype) -> Hashable:
    """Whether it is a pair, its rank and its width, and whether it suits the tokens of such an input."""
    x = source[0] if is_pair(source) else source
    if not isinstance(x, TENSOR_TYPES) or x.ndim == 0:
        return type(source).__name__
    *outer, width = x.shape
    batches: list[list[int]] = [[], [1], [batch]]
    if not x.is_floating_point():
        return x.ndim, width == length and outer[-1:] in batches, *outer[:-1]  # M-RoPE has more axes
    promotes = x.dtype == paddle.float64 and dtype != paddle.float64
    fits = outer[-1:] == [length] and outer[-2:-1] in batches and not promotes
    return x is source, x.ndim, width, fits, x.ndim == 4 and outer[0]


def unchanged(layer: Layer, tables: Sequence[Tensor]) -> Tables:
    """Tables that are narrower than a head turn only its first channels."""
    return tables[0], tables[1]


def as_given(layer: Layer, tables: Sequence[Tensor]) -> Tables:
    """(cos, sin) with an entry for each channel of a head, or for each of its halves."""
    halves = 2 * tables[0].shape[-1] == head_dim_of(layer)
    return unchanged(layer, [paddle.concat([x, x], axis=-1) if halves else x for x in tables])


def from_angles(layer: Layer, angles: Tensor) -> Tables:
    wide = widen(angles)  # a CPU has no 16-bit cos
    return as_given(layer, (wide.cos(), wide.sin()))


def for_adjacent_pairs(layer: Layer, tables: Sequence[Tensor]) -> Tables:
    """Half-split tables, for a layer that pairs channel 2i with 2i + 1."""
    return _each_twice(tables, head_dim_of(layer) // 2)


def for_some_adjacent_pairs(layer: Layer, tables: Sequence[Tensor]) -> Tables:
    """The same, where the tables are narrower than a head."""
    return _each_twice(tables, tables[0].shape[-1] // 2)


def _each_twice(tables: Sequence[Tensor], pairs: int) -> Tables:
    cos, sin = (paddle.stack([x[..., :pairs]] * 2, axis=-1).flatten(-2) for x in tables)
    return cos, sin


@dataclass(frozen=True)
class BySection:
    """M-RoPE: [3, B, S, D] to [B, S, D], each run of channels from its own axis of position."""

    sections: tuple[int, ...]

    def __call__(self, layer: Layer, tables: Sequence[Tensor]) -> Tables:
        runs = paddle.stack(list(tables), axis=1).split(list(self.sections) * 2, axis=-1)
        both = paddle.concat([run[i % 3] for i, run in enumerate(runs)], axis=-1)
        return both[0], both[1]


def by_section(layer: Layer) -> list[BySection]:
    """The reader for the sections that the layer or its config names, if any."""
    config = setting(layer, "config")
    ropes = (
        setting(layer, "rope_scaling"),
        setting(config, "rope_parameters"),
        setting(config, "rope_scaling"),
    )
    found = (setting(holder, "mrope_section") for holder in (layer, *ropes))
    return [BySection(tuple(x)) for x in found if isinstance(x, list | tuple) and x][:1]
