"""A model's result (a tuple, list or `ModelOutput`) whose logits are computed when they are read."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import ClassVar, SupportsIndex

from paddle_fusion.integrations.loss.logits import LazyLogits

_HELD = "_lazy_logits"


def handed_out(result: object) -> object:
    if isinstance(result, LazyLogits):
        return result.read()
    if isinstance(result, tuple | list) and any(isinstance(x, LazyLogits) for x in result):
        return _LazyTuple(result) if isinstance(result, tuple) else _LazyList(result)
    if isinstance(result, dict) and isinstance(logits := result.get("logits"), LazyLogits):
        vars(result)[_HELD] = logits
        object.__setattr__(result, "__class__", _lazy_output_class(type(result)))
    return result


def unread_logits(result: object) -> LazyLogits | None:
    """Those that a result holds first or by name, if nobody has read them, and so perhaps changed them."""
    found = tuple.__getitem__(result, 0) if isinstance(result, _LazyTuple) else result
    found = object.__getattribute__(found, "__dict__").get(_HELD) if isinstance(found, _LazyOutput) else found
    return found if isinstance(found, LazyLogits) and not found.is_read else None


def _read(x: object) -> object:
    return x.read() if isinstance(x, LazyLogits) else x


class _LazySequence:
    """Mixed into `tuple` or `list`, which is its `plain`."""

    plain: ClassVar[type]

    def __getitem__(self, index: SupportsIndex | slice) -> object:
        found = self.plain.__getitem__(self, index)  # type: ignore[index]
        return self.plain(map(_read, found)) if isinstance(index, slice) else _read(found)

    def __iter__(self) -> Iterator[object]:
        return map(_read, self.plain.__iter__(self))  # type: ignore[attr-defined]

    def __reversed__(self) -> Iterator[object]:
        return reversed([*self])

    def __add__(self, other: object) -> object:
        return self.plain(self) + other

    def __radd__(self, other: object) -> object:
        return other + self.plain(self)

    def __mul__(self, count: SupportsIndex) -> object:
        return self.plain(self) * count

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return repr(self.plain(self))

    def __reduce__(self) -> tuple[type, tuple[list[object]]]:
        return self.plain, ([*self],)


class _LazyTuple(_LazySequence, tuple[object, ...]):  # type: ignore[misc]
    plain = tuple


class _LazyList(_LazySequence, list[object]):  # type: ignore[misc]
    plain = list

    def copy(self) -> list[object]:
        return [*self]

    def pop(self, index: SupportsIndex = -1) -> object:
        return _read(super().pop(index))


class _LazyOutput:
    """Mixed into a `ModelOutput`, which gets its own class back at any use but a read of its loss."""

    def __new__(cls, *args: object, **kwargs: object) -> _LazyOutput:
        """`type(result)(...)` makes an ordinary one."""
        return cls.__bases__[1](*args, **kwargs)

    def __getattribute__(self, name: str) -> object:
        if name not in ("loss", "__class__"):
            _LazyOutput._settle(self)
        return object.__getattribute__(self, name)

    def __getitem__(self, key: object) -> object:
        if key in ("loss", 0) and self.loss is not None:
            return self.loss
        _LazyOutput._settle(self)
        return self[key]

    def __setitem__(self, key: str, value: object) -> None:
        _LazyOutput._settle(self)
        self[key] = value

    def __setattr__(self, name: str, value: object) -> None:
        _LazyOutput._settle(self)
        setattr(self, name, value)

    def _settle(self) -> None:
        logits = object.__getattribute__(self, "__dict__")[_HELD].read()
        object.__setattr__(self, "__class__", type(self).__bases__[1])
        del vars(self)[_HELD]
        self.logits = logits


@cache
def _lazy_output_class(cls: type) -> type:
    return type(cls.__name__, (_LazyOutput, cls), {})
