"""Logits that are computed only if someone reads them, and the results of a model that hold them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import SupportsIndex

import paddle
from paddle import Tensor

_HELD = "_lazy_logits"


class LazyLogits:
    """hidden @ weight. It is no tensor, so code that meets one by another road fails and is never wrong."""

    def __init__(self, hidden: Tensor, weight: Tensor, transposed: bool) -> None:
        """If `transposed`, the weight is given as [vocabulary, hidden]."""
        self.hidden, self.weight, self.transposed = hidden, weight, transposed
        self.value: Tensor | None = None

    def read(self) -> Tensor:
        if self.value is None:
            with paddle.set_grad_enabled(True):  # the operands know whether the forward pass had it
                self.value = paddle.matmul(self.hidden, self.weight, transpose_y=self.transposed)
            del self.hidden, self.weight
        return self.value

    def keep_operands(self) -> None:
        """An optimizer may step before the logits are read."""
        if self.value is None:
            self.hidden, self.weight = self.hidden.clone(), self.weight.clone()


def handed_out(result: object) -> object:
    """A model's result, in which a `LazyLogits` turns into a tensor when it is read."""
    if isinstance(result, LazyLogits):
        return result.read()
    if type(result) is tuple and (found := [x for x in result if isinstance(x, LazyLogits)]):
        found[0].keep_operands()
        return _LazyTuple(result)
    if isinstance(result, dict) and isinstance(logits := result.get("logits"), LazyLogits):
        logits.keep_operands()
        vars(result)[_HELD] = logits
        object.__setattr__(result, "__class__", _lazy_output_class(type(result)))
    return result


def unread_logits(result: object) -> LazyLogits | None:
    """Those that a result holds first or by name, if nobody has read them, and so perhaps changed them."""
    found = tuple.__getitem__(result, 0) if isinstance(result, _LazyTuple) else result
    found = object.__getattribute__(found, "__dict__").get(_HELD) if isinstance(found, _LazyOutput) else found
    return found if isinstance(found, LazyLogits) and found.value is None else None


def _read(x: object) -> object:
    return x.read() if isinstance(x, LazyLogits) else x


class _LazyTuple(tuple[object, ...]):
    def __getitem__(self, index: SupportsIndex | slice) -> object:  # type: ignore[override]
        found = super().__getitem__(index)
        return tuple(map(_read, found)) if isinstance(index, slice) else _read(found)  # type: ignore[call-overload]

    def __iter__(self) -> Iterator[object]:
        return map(_read, super().__iter__())

    def __add__(self, other: tuple[object, ...]) -> tuple[object, ...]:  # type: ignore[override]
        return (*self, *other)

    def __radd__(self, other: tuple[object, ...]) -> tuple[object, ...]:
        return (*other, *self)

    def __repr__(self) -> str:
        return repr((*self,))

    def __reduce__(self) -> tuple[type, tuple[list[object]]]:
        return tuple, ([*self],)


class _LazyOutput:
    """Mixed into a `ModelOutput`, which gets its own class back at any use but a read of its loss."""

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
