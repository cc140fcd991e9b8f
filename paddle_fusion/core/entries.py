"""Tests quickly whether many entries of dicts still hold the same objects."""

from __future__ import annotations

import enum
import gc
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from itertools import chain
from types import MappingProxyType
from typing import Any

from paddle_fusion.native import loader


class _Missing(enum.Enum):  # so that it is itself after pickling
    MISSING = enum.auto()


MISSING: Any = _Missing.MISSING

Entry = tuple[Mapping[Any, object], Hashable, object]  # a dict, a key, and its value or MISSING


def entries_test(entries: Iterable[Entry]) -> Callable[[], bool]:
    if loader.failure():
        return partial(_are_unchanged, list(entries))
    return partial(loader.kernels.is_unchanged, *located(entries), (), (), (), MISSING)


def _are_unchanged(entries: list[Entry]) -> bool:
    return all(mapping.get(key, MISSING) is value for mapping, key, value in entries)


def located(entries: Iterable[Entry]) -> tuple[tuple[object, ...], bytes]:
    """Native rows (dict, (key, value, ...), dict, ...), with each key once, and their positions."""
    groups: dict[int, tuple[object, dict[Hashable, object]]] = {}
    for mapping, key, value in entries:
        is_class = type(mapping) is MappingProxyType
        owner = gc.get_referents(mapping)[0] if is_class else mapping  # the dict behind the read-only view
        groups.setdefault(id(owner), (owner, {}))[1][sys.intern(key) if type(key) is str else key] = value
    rows = tuple(x for owner, found in groups.values() for x in (owner, tuple(chain(*found.items()))))
    return rows, loader.kernels.positions_of(rows)
