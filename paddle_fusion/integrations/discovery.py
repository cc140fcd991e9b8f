"""Finds the layers inside a model, predictor or pipeline, and the patching rule for each."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from importlib import import_module

from paddle.nn import Layer

from paddle_fusion.core.origins import package_of
from paddle_fusion.integrations.plan import Rule
from paddle_fusion.integrations.recognition import AnyAttention, recognise
from paddle_fusion.integrations.verify.source import LIBRARIES

Placed = tuple[str, Layer, Layer | None]  # (path, layer, parent)
_HOLDER_PACKAGES = ("paddlex", "paddleocr")


def join(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def is_holder(x: object) -> bool:
    return hasattr(x, "__dict__") and any(package_of(cls) in _HOLDER_PACKAGES for cls in type(x).__mro__)


def contents(root: object) -> dict[str, object]:
    """By path, the outermost layers in `root`, and the pipelines and predictors on the way to them."""
    if not isinstance(root, Layer) and not is_holder(root):
        raise TypeError(
            f"model is of type {type(root).__name__}; expected a paddle.nn.Layer, "
            "or a predictor or pipeline of PaddleX or PaddleOCR"
        )
    found, seen, queue = {}, {id(root)}, deque([("", root)])
    while queue:
        path, x = queue.popleft()
        if not isinstance(x, list | tuple | dict):
            found[path] = x
        if isinstance(x, Layer):
            continue
        for name, member in _members(x):
            if id(member) not in seen and (
                isinstance(member, Layer | list | tuple | dict) or is_holder(member)
            ):
                seen.add(id(member))
                queue.append((join(path, name), member))
    return found


def _members(x: object) -> list[tuple[object, object]]:
    if isinstance(x, list | tuple):
        return list(enumerate(x))
    members = x if isinstance(x, dict) else vars(x)
    return [(name, member) for name, member in members.items() if not isinstance(member, int | str)]


def walk(path: str, layer: Layer, parent: Layer | None, seen: set[Layer]) -> Iterator[Placed]:
    """Parents first, and each layer once."""
    if layer not in seen:
        seen.add(layer)
        yield path, layer, parent
        for name, child in layer.named_children():
            yield from walk(join(path, name), child, layer, seen)


def is_from_library(x: object) -> bool:
    return package_of(type(x)) in LIBRARIES


def rule_for(x: object, given: Mapping[type, Rule]) -> Rule | None:
    """The caller's rule; or that of the library which `x` comes from; or the one that it resembles."""
    attention = AnyAttention()
    for cls in type(x).__mro__:
        if cls in given:
            return given[cls]
        if package_of(cls) in LIBRARIES:
            library = import_module(f"{__package__}.{package_of(cls)}")
            attention = library.ATTENTION
            if rule := library.rule_for(x, cls.__name__):
                return rule
    return recognise(x, attention) if isinstance(x, Layer) else None
