"""The forward of a patched layer: a proved form where it applies, and the layer's own everywhere else."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from paddle.nn import Layer

from paddle_fusion.core.tensors import TENSOR_TYPES, untraced
from paddle_fusion.integrations.form import Signature
from paddle_fusion.integrations.overrides import Override, installed
from paddle_fusion.integrations.proof import Proof, same_setting
from paddle_fusion.integrations.twin import absorbed, follow
from paddle_fusion.nn.packed import UnpackedForward


class FusedForward:
    def __init__(self, layer: Layer, proof: Proof) -> None:
        self.proof, self.form = proof, proof.form
        self.signature = Signature(layer, self.form.arguments)
        parts = dict(absorbed(layer))
        self._parts = [(parts[path[:-1]], path[-1], part) for path, part in parts.items() if path]
        names = defaultdict(list)
        for *path, name in proof.reads:
            if name not in self.form.follows:
                names[tuple(path)].append(name)
        holders = [(follow(layer, path), read) for path, read in names.items()]
        self._settings = [(x, read, list(map(vars(x).get, read))) for x, read in holders]

    def __call__(self, layer: Layer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        form, call = self.form_for(layer, args, kwargs)
        return original(*args, **kwargs) if form is None else form.run(layer, call)

    @untraced
    def form_for(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        call = self.signature.bind(args, kwargs)
        if call is None or not isinstance(call.x, TENSOR_TYPES) or not self.still_holds(layer):
            return None, None
        form, call.layout = self.proof.cases.get(self.form.kind(layer, call), (None, None))
        return form if form is not None and form.accepts(layer, call) else None, call

    def still_holds(self, layer: Layer) -> bool:
        """Whether the layer is as it was proved, and no hook waits on a part that the form would skip."""
        if layer.training and not self.proof.trains:
            return False
        for parent, name, part in self._parts:
            if parent._sub_layers.get(name) is not part or part.training > layer.training or is_hooked(part):
                return False
        for holder, names, values in self._settings:
            now = list(map(vars(holder).get, names))
            if not (all(map(operator.is_, now, values)) or all(map(same_setting, now, values))):
                return False
        return True


def fused_forward(layer: Layer) -> FusedForward | None:
    return installed(layer, "forward", FusedForward)


def is_hooked(layer: Layer) -> bool:
    forward = vars(layer).get("forward")
    foreign = forward is not None and not isinstance(forward, Override | UnpackedForward)
    return bool(foreign or layer._forward_pre_hooks or layer._forward_post_hooks)
