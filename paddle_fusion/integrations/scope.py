"""State that lasts for one call of a model, in one thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class Memo:
    """Within `scope()`, what depends only on one object is computed once. Outside, it is every time."""

    def __init__(self) -> None:
        self._results: ContextVar[dict[Any, Any] | None] = ContextVar("results", default=None)

    def scope(self) -> Any:
        return setting(self._results, {})

    def once(self, purpose: Any, source: Any, compute: Callable[[], T]) -> T:
        results = self._results.get()
        if results is None:
            return compute()
        key = (purpose, id(source))
        if key not in results:
            results[key] = (compute(), source)  # holding the source keeps its id from being reused
        return results[key][0]


FORWARD = Memo()  # one pass through a stack of layers, which all ask for the same tables and masks
GENERATION = Memo()  # one call of `generate`

# The norm before the LM head of the model that is generating. It passes on the last position only.
FINAL_NORM: ContextVar[Any] = ContextVar("final_norm", default=None)


def in_forward_scope(layer: Any, original: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    with FORWARD.scope():
        return original(*args, **kwargs)
