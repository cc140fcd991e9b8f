"""A copy of a layer to probe, so that the user's own hooks, mode and state are never involved."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, reduce
from types import MethodType
from typing import Any

from paddle import Tensor, nn

from paddle_fusion.core.tensors import to_device_of
from paddle_fusion.integrations.overrides import shallow_copy
from paddle_fusion.integrations.probes import noise
from paddle_fusion.nn.frozen import FrozenWeight, as_parameter
from paddle_fusion.nn.model_linears import PackedLinear, use_our_kernel
from paddle_fusion.nn.packed import frozen_weights, weight_of

Path = tuple[str, ...]  # of attributes, from the layer

_OF_EVERY_LAYER = frozenset([*vars(nn.Layer()), *dir(nn.Layer)])
_RANK = 16
_LARGEST_SEEDED = 2**18  # elements
# Settings that only choose a kernel which a CPU lacks, or a dtype, and what a twin has in their place.
PORTABLE = {"fuse_rms_norm": False, "use_fused_rms_norm": False, "dtype": "float32"}
_KERNEL_CHOICE = "attn_implementation"  # Gemma's forward changes it, for a call with no mask


def follow(layer: nn.Layer, path: Path) -> Any:
    return reduce(getattr, path, layer)


def is_projection(layer: nn.Layer) -> bool:
    """A Linear, or a layer that takes the place of one."""
    return any(word in cls.__name__.lower() for cls in type(layer).__mro__ for word in ("linear", "lora"))


def absorbed(layer: nn.Layer, path: Path = ()) -> Iterator[tuple[Path, nn.Layer]]:
    """The layer, and those in it whose work a form takes over: all but projections and rotary tables."""
    yield path, layer
    for name, child in layer._sub_layers.items():
        if child is not None and name != "rotary_emb" and not is_projection(child):
            yield from absorbed(child, (*path, name))


class LowRankLinear(nn.Layer):
    """A seeded Linear that is cheap at any width, and keeps the size of its input."""

    def __init__(self, linear: nn.Layer, seed: int) -> None:
        super().__init__()
        weight, bias = weight_of(linear), linear._parameters.get("bias")
        (k, n), self.bias = weight.shape, None
        weight = weight.parts()[0].data if isinstance(weight, FrozenWeight) else weight
        self.down = to_device_of(weight, noise(seed, k, _RANK) * k**-0.5)
        self.up = to_device_of(weight, noise(seed + 1, _RANK, n) * _RANK**-0.5)
        if bias is not None:
            self.bias = to_device_of(weight, noise(seed + 2, n) / 4)

    @cached_property
    def weight(self) -> Tensor:
        return self.down @ self.up

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x @ self.down, self.up, self.bias)


class Twin:
    """`layer` is the copy, in float32. `reads` and `writes` name the settings that its forward has used.

    A layer's own weights may hide a difference, as a bias of zeros does. A `seeded` twin has random ones.
    """

    def __init__(self, layer: nn.Layer, seeded: bool) -> None:
        self.reads: set[Path] = set()
        self.writes: set[Path] = set()
        self._seeded, self._seed = seeded, 0
        self._watched = {x: path for path, x in absorbed(layer)} if seeded else {}
        self._copies: list[nn.Layer] = []
        self.layer = self._copy(layer)

    def __enter__(self) -> Twin:
        return self

    def __exit__(self, *_: object) -> None:
        for layer in self._copies:  # they are in cycles, which would keep the wide weights in memory
            vars(layer).clear()

    @contextmanager
    def changed(self, settings: dict[Path, Any], training: bool) -> Iterator[None]:
        changes = [(follow(self.layer, path[:-1]), path[-1], value) for path, value in settings.items()]
        changes += [(layer, "training", True) for layer in self._copies if training]
        changes += [
            (x, _KERNEL_CHOICE, vars(x)[_KERNEL_CHOICE]) for x in self._copies if _KERNEL_CHOICE in vars(x)
        ]
        before = [(vars(holder), name, getattr(holder, name)) for holder, name, _ in changes]
        for holder, name, value in changes:
            vars(holder)[name] = value
        try:
            yield
        finally:
            for attributes, name, value in before:
                attributes[name] = value

    def _copy(self, layer: nn.Layer) -> nn.Layer:
        self._seed += 3
        if self._seeded and self._copies and isinstance(layer, nn.Linear):
            return LowRankLinear(layer, self._seed)
        twin = self._with_settings(layer, self._watched.get(layer))
        self._copies.append(twin)
        vars(twin).pop("forward", None)
        vars(twin).update(training=False, _forward_pre_hooks=OrderedDict(), _forward_post_hooks=OrderedDict())
        for name, parameter in layer._parameters.items():
            if name in frozen_weights(layer) and not isinstance(layer, PackedLinear):
                parameter = vars(twin).pop(name).for_reading()
            if parameter is not None:
                twin._parameters[name] = self._parameter(parameter)
        for name, child in layer._sub_layers.items():
            twin._sub_layers[name] = None if child is None else self._copy(child)
        if type(twin) is nn.Linear:
            use_our_kernel(twin)  # our product is quicker on a few rows
        return twin

    def _parameter(self, parameter: Tensor) -> Tensor:
        self._seed += 1
        if self._seeded and parameter.size <= _LARGEST_SEEDED:
            # Trainable, since Paddle's layer_norm on a CPU gives a wrong gradient under frozen weights.
            values = noise(self._seed, *parameter.shape) / 4 + (parameter.ndim == 1)
            return as_parameter(to_device_of(parameter, values), trainable=True)
        return as_parameter(parameter.detach().astype("float32"), trainable=False)

    def _with_settings(self, x: Any, path: Path | None, depth: int = 2) -> Any:
        """A copy of a layer or a config, and of the configs in it. With a `path`, it records their use."""
        twin = shallow_copy(x, None if path is None else self._recording(x, path))
        vars(twin).update({k: v for k, v in PORTABLE.items() if k in vars(x) or not isinstance(x, nn.Layer)})
        for name, value in vars(x).items():
            if isinstance(value, str) and value == "flashmask":
                vars(twin)[name] = "paddle_fusion"
            elif isinstance(value, MethodType) and value.__self__ is x:
                vars(twin)[name] = MethodType(value.__func__, twin)
            elif depth and name not in _OF_EVERY_LAYER and is_config(value):
                vars(twin)[name] = self._with_settings(
                    value, None if path is None else (*path, name), depth - 1
                )
        return twin

    def _recording(self, x: Any, path: Path) -> type:
        base: Any = type(x)
        ignored = _OF_EVERY_LAYER.union(
            PORTABLE, *(vars(x).get(k, ()) for k in ("_parameters", "_sub_layers"))
        )

        def read(twin: Any, name: str) -> Any:
            if name not in ignored:
                self.reads.add((*path, name))
            return base.__getattribute__(twin, name)

        def write(twin: Any, name: str, value: Any) -> None:
            if name not in ignored and name != _KERNEL_CHOICE:
                self.writes.add((*path, name))
            base.__setattr__(twin, name, value)

        return type(base.__name__, (base,), {"__getattribute__": read, "__setattr__": write})


def is_config(x: Any) -> bool:
    return type(x).__name__.lower().endswith(("config", "cfg", "namespace", "args", "options", "settings"))
