"""Finds the models in what a user holds, and the rule for each of their layers."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module
from typing import Any

from paddle.nn import Layer

from paddle_fusion.integrations.plan import Rule

# Each has a module here of the same name, whose RULES map qualified class names to rules.
LIBRARIES = {"paddlex": "3.7", "paddleformers": "1.2"}
_HOLDER_PACKAGES = ("paddlex", "paddleocr")


def qualified(cls: Any) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def join(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def _packages(x: Any) -> set[str]:
    return {cls.__module__.partition(".")[0] for cls in type(x).__mro__}


def _is_holder(x: Any) -> bool:
    return hasattr(x, "__dict__") and not _packages(x).isdisjoint(_HOLDER_PACKAGES)


def contents(root: Any) -> dict[str, Any]:
    """By path, the outermost layers in `root`, and the pipelines and predictors on the way to them."""
    if not isinstance(root, Layer) and not _is_holder(root):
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
                isinstance(member, Layer | list | tuple | dict) or _is_holder(member)
            ):
                seen.add(id(member))
                queue.append((join(path, name), member))
    return found


def _members(x: Any) -> list[tuple[Any, Any]]:
    if isinstance(x, list | tuple):
        return list(enumerate(x))
    members = x if isinstance(x, dict) else vars(x)
    return [(name, member) for name, member in members.items() if not isinstance(member, int | str)]


def walk(path: str, layer: Layer, parent: Layer | None, seen: set[int]) -> Iterator[tuple[str, Layer, Any]]:
    """(path, layer, parent), parents first and each layer once."""
    if id(layer) not in seen:
        seen.add(id(layer))
        yield path, layer, parent
        for name, child in layer.named_children():
            yield from walk(join(path, name), child, layer, seen)


@cache
def _lineage(cls: type) -> tuple[str, ...]:
    """The class, and each base whose methods it leaves as they are."""
    names, redefined = [], set()  # type: list[str], set[str]
    for base in cls.__mro__:
        methods = {name for name, x in vars(base).items() if hasattr(x, "__get__") and name[:2] != "__"}
        if methods & redefined:
            break
        names.append(qualified(base))
        redefined |= methods
    return tuple(names)


class Rulebook:
    """The rules of the libraries met so far, and the caller's own."""

    def __init__(self, own: Mapping[type, Rule]) -> None:
        self._rules = {qualified(cls): rule for cls, rule in own.items()}
        self._modules: set[str] = set()
        self._libraries: set[str] = set()

    def rule_for(self, x: Any) -> Rule | None:
        for library in (_packages(x) & LIBRARIES.keys()) - self._libraries:
            self._load(library)
        for depth, cls in enumerate(type(x).__mro__):
            rule = self._rules.get(qualified(cls))
            # A rule that only wraps the stock methods also suits a subclass that redefines them.
            if rule is not None and (depth < len(_lineage(x.__class__)) or getattr(rule, "wraps", False)):
                return rule
        return None

    def knows_module_of(self, x: Any) -> bool:
        """Whether `x` is part of a supported family, though it may need no rule."""
        return any(name.rpartition(".")[0] in self._modules for name in _lineage(x.__class__))

    def _load(self, library: str) -> None:
        version, supported = import_module(library).__version__, LIBRARIES[library]
        if version.split(".")[:2] != supported.split("."):
            raise ValueError(f"model comes from {library} {version}; expected {library} {supported}.x")
        rules = import_module(f"{__package__}.{library}").RULES
        self._rules = rules | self._rules
        self._modules |= {name.rpartition(".")[0] for name in rules}
        self._libraries.add(library)
