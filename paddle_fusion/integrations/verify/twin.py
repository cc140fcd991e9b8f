"""Copies a layer for test runs, so that verification never uses the user's hooks, mode or weights."""

from __future__ import annotations

import math
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from types import MethodType
from typing import TypeVar

import paddle
from paddle import Tensor, nn

from paddle_fusion.core.origins import package_of
from paddle_fusion.core.stock_layers import Linear
from paddle_fusion.core.tensors import to_device_of
from paddle_fusion.integrations.forms.form import Declined, setting
from paddle_fusion.integrations.overrides import shallow_copy, unhooked_copy
from paddle_fusion.integrations.verify.probes import noise
from paddle_fusion.integrations.verify.source import LIBRARIES
from paddle_fusion.nn.frozen import FrozenWeight, as_parameter
from paddle_fusion.nn.packed import bias_of, weight_of, weights_in

T = TypeVar("T")

ROTARY = "rotary_emb"  # a sublayer that forms call as it is
_RANK = 16
_PERIOD = 2**18 + 3  # of a large weight's values. It is prime, so that rows and experts differ.
# The libraries' settings that only choose a kernel which a CPU lacks, or a dtype, and a twin's values.
_PORTABLE = {"fuse_rms_norm": False, "use_fused_rms_norm": False, "dtype": "float32"}


def is_projection(layer: nn.Layer) -> bool:
    """A Linear, or a layer that takes the place of one. A `LinearScalingRotaryEmbedding` has no weights."""
    if isinstance(layer, Linear | LowRankLinear):
        return True
    is_named = any(word in cls.__name__.lower() for cls in type(layer).__mro__ for word in ("linear", "lora"))
    return is_named and bool(weights_in(layer))


def matrix_shape(projection: nn.Layer) -> list[int]:
    """[in, out]. A layer with no `weight` is never fused, but its parent's rule first asks for its shape."""
    if isinstance(projection, LowRankLinear):
        return [len(projection.down), projection.up.shape[1]]
    weights = weights_in(projection)
    shapes = [
        list(x.shape)
        for name, x in weights.items()
        if x.ndim == 2 and (name == "weight" or "weight" not in weights)
    ]
    if not shapes:
        raise Declined(f"its {type(projection).__name__} has no matrix of weights")
    return max(shapes, key=lambda shape: shape[0] * shape[1])


class LowRankLinear(nn.Layer):
    """A seeded Linear that is cheap at any width, and keeps the size of its input."""

    def __init__(self, linear: nn.Layer, seed: int, like: Tensor) -> None:
        super().__init__()
        (k, n), has_bias = matrix_shape(linear), bias_of(linear) is not None
        self.down = to_device_of(like, noise(seed, k, _RANK) * k**-0.5)
        self.up = to_device_of(like, noise(seed + 1, _RANK, n) * _RANK**-0.5)
        self.bias = to_device_of(like, noise(seed + 2, n) / 4) if has_bias else None

    @cached_property
    def weight(self) -> Tensor:
        return self.down @ self.up

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x @ self.down, self.up, self.bias)


class RandomTables(nn.Layer):
    """Tables shaped as those of `rotary`. Real ones hardly turn some channels, which hides a difference.

    Other position ids, or none, give other tables.
    """

    def __init__(self, rotary: nn.Layer, like: Tensor) -> None:
        super().__init__()
        self.rotary, self.like = unhooked_copy(rotary), like  # it changes only its own attributes

    def forward(self, *args: object, **kwargs: object) -> tuple[Tensor, ...]:
        tables = self.rotary(*args, **kwargs)
        ids = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and not x.is_floating_point()]
        first = sum(zlib.crc32(x.numpy().astype("int64").tobytes()) for x in ids)
        return tuple(
            to_device_of(self.like, noise(seed, *x.shape) * 0.7) for seed, x in enumerate(tables, first)
        )


class Twin:
    """`layer` is the copy, in float32. Its weights are random, since zeros and ones hide differences."""

    def __init__(self, layer: nn.Layer, on_cpu: bool = False) -> None:
        first = next(iter(weights_in(layer).values()), None)
        self.like = paddle.empty([1], "float32")  # a tensor on the copy's device
        if on_cpu:
            self.like = self.like.cpu()
        elif first is not None:
            self.like = self.like.to(first.place)
        self.altered: set[tuple[int, str]] = set()  # the settings that differ here, as (id of owner, name)
        self._seed = 0
        self._copies: list[nn.Layer] = []
        self._settings: list[dict[str, object]] = []
        self.layer = self._copy(layer)
        indices = [setting(x, "layer_idx") for x in reversed(self._copies)]
        self.layer_idx: int = next((x for x in indices if isinstance(x, int)), 0)  # of its entry in a cache

    def __enter__(self) -> Twin:
        return self

    def __exit__(self, *_: object) -> None:
        for layer in self._copies:  # they are in cycles, which would keep the layer's weights in memory
            vars(layer).clear()

    @contextmanager
    def changed(self, settings: Mapping[str, object], training: bool) -> Iterator[None]:
        before = [dict(vars(layer)) for layer in self._copies]
        vars(self.layer).update(settings)
        for layer in self._copies:
            vars(layer)["training"] = training
        self._settings = self._strings()
        try:
            yield
        finally:
            for layer, attributes in zip(self._copies, before, strict=True):
                vars(layer).update(attributes)

    def is_changed(self) -> bool:
        """Gemma's forward switches its attention function for good, on a call with no mask."""
        return self._strings() != self._settings

    def _strings(self) -> list[dict[str, object]]:
        return [{name: x for name, x in vars(layer).items() if isinstance(x, str)} for layer in self._copies]

    def _copy(self, layer: nn.Layer) -> nn.Layer:
        self._seed += 3
        if self._copies and is_projection(layer):
            return LowRankLinear(layer, self._seed, self.like)
        twin = self._portable(layer)
        self._copies.append(twin)
        vars(twin).pop("forward", None)
        vars(twin).update(_forward_pre_hooks=OrderedDict(), _forward_post_hooks=OrderedDict())
        for name in layer._parameters:
            if (weight := weight_of(layer, name)) is not None:
                vars(twin).pop(name, None)
                twin._parameters[name] = self._parameter(weight)
        for name, child in layer._sub_layers.items():
            if child is not None:
                twin._sub_layers[name] = (
                    RandomTables(child, self.like) if name == ROTARY else self._copy(child)
                )
        return twin

    def _parameter(self, weight: Tensor | FrozenWeight) -> Tensor:
        self._seed += 1
        if (size := math.prod(weight.shape)) <= _PERIOD:
            values = to_device_of(self.like, noise(self._seed, *weight.shape) / 4 + (weight.ndim == 1))
        else:  # one allocation, of values that are small enough for a wide layer
            period = to_device_of(self.like, noise(self._seed, _PERIOD) / 32)
            whole, rest = divmod(size, _PERIOD)
            values = paddle.concat([period] * whole + [period[:rest]]).reshape(weight.shape)
        return as_parameter(values, False)

    def _portable(self, x: T) -> T:
        """A copy of a layer. That of a library's has a copy of its config, which asks for no GPU kernel."""
        twin = shallow_copy(x)
        settings: dict[str, object] = {}
        is_library = any(package_of(cls) in LIBRARIES for cls in type(x).__mro__)
        for name, value in vars(x).items():
            if isinstance(value, MethodType) and value.__self__ is x:
                vars(twin)[name] = MethodType(value.__func__, twin)
            elif is_library and isinstance(value, str) and value == "flashmask":
                settings[name] = "paddle_fusion"
            elif is_library and name == "config" and hasattr(value, "attribute_map"):
                vars(twin)[name] = self._portable(value)
        if is_library:
            settings |= {k: v for k, v in _PORTABLE.items() if k in vars(x) or not isinstance(x, nn.Layer)}
        vars(twin).update(settings)
        self.altered |= {(id(x), name) for name, value in settings.items() if vars(x).get(name) != value}
        return twin
