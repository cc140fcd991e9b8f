"""The report that `patch` returns: which layers were fused, and why the others were not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(repr=False)
class Report:
    """`replaced` and `left` map a layer's path to what it runs on now, or to why it was left.

    `notes` point out settings that cost speed or accuracy. A report is true if anything was replaced.
    """

    model: str
    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.replaced)

    def __repr__(self) -> str:
        replaced, left = _lines(self.replaced, _own_name), _lines(self.left, _any_index)
        lines = [f"{self.model}: {'patched' if self else 'nothing to patch'}"]
        for title, entries in (("Replaced", replaced), ("Left alone", left), ("Notes", self.notes)):
            if entries:
                lines += [f"{title}:", *(f"  {entry}" for entry in entries)]
        return "\n".join(lines)


def _any_index(path: str) -> str:
    return ".".join("*" if part.isdecimal() else part for part in path.split("."))


def _own_name(path: str) -> str:
    """The last part of the path, and the list's name before an index."""
    parts = _any_index(path).split(".")
    return ".".join(parts[-2:] if parts[-1] == "*" else parts[-1:])


def _lines(entries: dict[str, str], shorten: Callable[[str], str]) -> list[str]:
    """One line for each text, with the count and the names of its layers."""
    groups = defaultdict(list)
    for path, text in entries.items():
        groups[text].append(shorten(path) or "(model)")
    return [f"{text} ({len(names)}): {', '.join(dict.fromkeys(names))}" for text, names in groups.items()]
